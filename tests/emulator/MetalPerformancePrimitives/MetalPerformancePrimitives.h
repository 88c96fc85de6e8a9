// A stand-in for Apple's tensor operations, read after metal.h and in the same two ways.
//
// It has only the product whose lane layout MLX's steel/gemm/nax.h documents: 16 x 16 bytes times
// the transpose of 32 x 16, by one SIMD group. Any other fails to compile.
namespace metal {
struct execution_simdgroup;
template <typename T> struct Plain { typedef T Type; };
#ifdef __OPENCL_CPP_VERSION__
template <typename T> struct Plain<thread T> { typedef T Type; };
#endif
template <typename T> using remove_addrspace_t = typename Plain<T>::Type;
}

namespace mpp::tensor_ops {

// Metal lets a template take this struct. C++17 does not, so it converts to a number.
struct matmul2d_descriptor {
    enum class mode { multiply, multiply_accumulate };
    int code;
    constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right,
                                  bool relaxed, mode how) thread
        : code(m == 16 && n == 32 && k == 16 && !transpose_left && transpose_right && !relaxed
                   ? int(how) : -1) {}
    constexpr operator int() const thread { return code; }
};

// A lane's share. Its elements start as garbage, since the compiler fills them with a pattern.
template <typename T, int COUNT> struct Cooperative {
    T elements[COUNT];
    thread T &operator[](ushort i) thread BODY(return elements[i];)
};
typedef Cooperative<int8_t, 8> Left;
typedef Cooperative<int8_t, 16> Right;
typedef Cooperative<int32_t, 16> Sums;

// The types that a product may be asked for.
template <typename A, typename B, typename C> struct Inputs;
template <> struct Inputs<int8_t, int8_t, int32_t> { typedef Left First; typedef Right Second; };
template <> struct Inputs<Left, Right, int32_t> { typedef Sums Result; };

template <int DESCRIPTOR, typename Scope> struct matmul2d {
    static_assert(DESCRIPTOR >= 0 && __is_same(Scope, metal::execution_simdgroup));

    template <typename... Types> typename Inputs<Types...>::First
    get_left_input_cooperative_tensor() thread BODY(Left left; return left;)

    template <typename... Types> typename Inputs<Types...>::Second
    get_right_input_cooperative_tensor() thread BODY(Right right; return right;)

    template <typename... Types> typename Inputs<Types...>::Result
    get_destination_cooperative_tensor() thread BODY(Sums sums; return sums;)

    void run(thread Left &a, thread Right &b, thread Sums &c, HERE) thread BODY(
        lanes_multiply_16x32(c.elements, a.elements, b.elements, DESCRIPTOR, line);)
};

}
