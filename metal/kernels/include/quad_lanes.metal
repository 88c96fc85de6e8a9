// The lanes of lanes.metal for every unit but Apple's: each four neighbouring lanes share a line.
namespace bonsai {

inline uint line_of(uint lane) {
    return lane / 4;
}

inline uint place_of(uint lane) {
    return lane % 4;
}

} // namespace bonsai
