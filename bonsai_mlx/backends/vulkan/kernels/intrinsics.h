// What only a GPU can do. These functions have no bodies: the translator knows them by name.

extern "C" {

[[gnu::const]] unsigned gpu_local_index();
[[gnu::const]] unsigned gpu_subgroup_index();
[[gnu::const]] unsigned gpu_subgroup_lane();
[[gnu::const]] unsigned gpu_threadgroup_x();
[[gnu::const]] unsigned gpu_threadgroup_y();
[[gnu::const]] unsigned gpu_threadgroup_z();

// The sum of the products of four bytes. Those of b are signed.
[[gnu::const]] int gpu_dot_signed(unsigned a, unsigned b);
[[gnu::const]] int gpu_dot_unsigned(unsigned a, unsigned b);
[[gnu::const]] float gpu_half_to_float(unsigned bits);
// These two may be wrong by several last places.
[[gnu::const]] float gpu_estimate_reciprocal(float x);
[[gnu::const]] float gpu_estimate_inverse_root(float x);

// Every lane of a subgroup must call these together.
unsigned gpu_subgroup_shuffle(unsigned x, unsigned lane);
unsigned gpu_subgroup_shuffle_xor(unsigned x, unsigned mask);
unsigned gpu_subgroup_ballot(bool x);
int gpu_subgroup_sum(int x);
float gpu_subgroup_max(float x);

// A barrier, which every thread of the threadgroup must call.
void gpu_barrier();
// A barrier that some threads may call without the rest. The translator brings the rest to it.
void gpu_rendezvous();
}
