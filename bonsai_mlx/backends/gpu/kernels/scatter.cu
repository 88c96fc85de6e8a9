// Puts 16-bit words into a pool, in place.
//
// Grid    (the number of words, rounded up to THREADS).
template <int THREADS>
[[kernel]] void scatter(const device uint32_t *indexes, const constant int *indexes_shape,
                        const device uint16_t *words, device uint16_t *pool,
                        uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint i = thread_position_in_grid.x;
    if (i < uint(indexes_shape[0])) pool[indexes[i]] = words[i];
}
