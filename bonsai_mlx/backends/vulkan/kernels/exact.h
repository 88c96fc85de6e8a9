// Division, square root, fma and rounding to half, each rounded as IEEE 754 says.
//
// Vulkan promises none of these, so they are done in integers. Subnormals are exact too, even on a
// GPU that flushes them. A result that is not a number has no particular bits.
namespace exact {

constexpr uint SIGN = 0x80000000, INFINITE = 0x7F800000, NOT_A_NUMBER = 0x7FC00000;
constexpr uint LEADING_BIT = 1 << 23;

inline uint sign_of(float x) {
    return as_type<uint>(x) & SIGN;
}

inline uint magnitude_of(float x) {
    return as_type<uint>(x) & ~SIGN;
}

inline int clamp(int x, int least, int most) {
    return x < least ? least : x > most ? most : x;
}

// A magnitude as mantissa / 2^23 * 2^exponent. The mantissa has its LEADING_BIT, unless it is 0.
struct Parts {
    uint mantissa;
    int exponent;
};

inline Parts split(uint magnitude) {
    int field = magnitude >> 23, shift = field > 0 ? 0 : __builtin_clz(magnitude | 1) - 8;
    uint mantissa = field > 0 ? magnitude % LEADING_BIT + LEADING_BIT : magnitude << shift;
    return {mantissa, (field > 0 ? field : 1 - shift) - 127};
}

// Returns x / 2^count, to the nearest whole number, with ties to even.
inline uint shift_to_nearest(uint x, uint count) {
    uint below_half = (1u << (count - 1)) - 1, odd = x >> count & 1;
    return (x + below_half + odd) >> count;
}

// Returns x / 2^count, rounded down. The lowest bit is "sticky": it is set if any bit was lost.
inline ulong shift_sticky(ulong x, int count) {
    count = clamp(count, 0, 63);
    return x >> count | (x >> count << count != x);
}

// Returns the float's magnitude nearest to mantissa / 2^25 * 2^exponent. The mantissa has 26 bits,
// of which the lowest is sticky.
inline uint round_to_float(uint mantissa, int exponent) {
    uint kept = shift_to_nearest(mantissa, 2 + clamp(-126 - exponent, 0, 26));
    // The leading bit adds one to the exponent's field, and so does a carry from the rounding.
    return exponent > 127 ? INFINITE : (clamp(exponent + 126, 0, 253) << 23) + kept;
}

// Finds 25 bits of the quotient from an estimate. The remainder is small, so arithmetic that wraps
// at 32 bits gives it exactly, and it corrects the estimate.
inline float divide(float a, float b) {
    uint top = magnitude_of(a), bottom = magnitude_of(b);
    Parts x = split(top), y = split(bottom);
    bool smaller = x.mantissa < y.mantissa;
    uint dividend = x.mantissa << smaller, divisor = y.mantissa | LEADING_BIT; // Never 0.

    float reciprocal = gpu_estimate_reciprocal(float(divisor));
    auto remainder = [&](uint quotient) { return int((dividend << 24) - quotient * divisor); };
    uint quotient = uint(float(dividend) * reciprocal * 0x1p24f);
    quotient += int(__builtin_rintf(float(remainder(quotient)) * reciprocal));
    quotient -= remainder(quotient) < 0;

    uint sticky = remainder(quotient) != 0;
    uint result = round_to_float(2 * quotient + sticky, x.exponent - y.exponent - smaller);
    bool zero = (top == 0) | (bottom == INFINITE), infinite = (top == INFINITE) | (bottom == 0);
    bool undefined = (top > INFINITE) | (bottom > INFINITE) | (zero & infinite);
    result = undefined ? NOT_A_NUMBER : infinite ? INFINITE : zero ? 0 : result;
    return as_type<float>(result | (sign_of(a) ^ sign_of(b)));
}

// Finds the floor of the root as `divide` finds its quotient. A root is never halfway between two
// floats, and is nearer to the next if the remainder exceeds it.
inline float sqrt(float a) {
    uint magnitude = magnitude_of(a);
    Parts x = split(magnitude);
    uint radicand = (x.mantissa | LEADING_BIT) << (x.exponent & 1); // Now the exponent is even.

    float scaled = float(radicand) * 0x1p23f, inverse = gpu_estimate_inverse_root(scaled);
    auto remainder = [&](uint root) { return int((radicand << 23) - root * root); };
    uint root = uint(scaled * inverse);
    root += int(__builtin_rintf(float(remainder(root)) * inverse * 0.5f));
    root -= remainder(root) < 0;
    root += remainder(root) > int(root);

    uint result = (((x.exponent >> 1) + 126) << 23) + root;
    result = sign_of(a) ? NOT_A_NUMBER : magnitude >= INFINITE ? magnitude : result;
    return magnitude == 0 ? a : as_type<float>(result);
}

inline ushort to_half(float a) {
    constexpr uint SMALLEST_NORMAL = 0x38800000, OVERFLOWS = 0x477FF000; // 2^-14 and 65,520.
    uint magnitude = magnitude_of(a), mantissa = magnitude % LEADING_BIT + LEADING_BIT;
    uint normal = shift_to_nearest(magnitude - ((127 - 15) << 23), 13);
    uint subnormal = shift_to_nearest(mantissa, clamp(126 - int(magnitude >> 23), 14, 25));
    uint result = magnitude < SMALLEST_NORMAL ? subnormal : normal;
    result = magnitude > INFINITE ? 0x7E00 : magnitude >= OVERFLOWS ? 0x7C00 : result;
    return result | sign_of(a) >> 16;
}

// Returns 1 with the sign of x, unless x is zero, infinite or not a number.
inline float unit_of(float x) {
    bool ordinary = (magnitude_of(x) != 0) & (magnitude_of(x) < INFINITE);
    return ordinary ? as_type<float>(sign_of(x) | as_type<uint>(1.0f)) : x;
}

// Lines up the whole product and c in 64 bits, with bit 60 as their unit, and rounds their sum.
inline float fma(float a, float b, float c) {
    Parts x = split(magnitude_of(a)), y = split(magnitude_of(b)), z = split(magnitude_of(c));
    int lead = x.exponent + y.exponent - z.exponent; // Of the product over c.
    ulong product = shift_sticky(ulong(x.mantissa) * y.mantissa << 14, -lead);
    ulong addend = shift_sticky(ulong(z.mantissa) << 37, lead);
    ulong sum = (sign_of(a) != sign_of(b) ? -product : product) + (sign_of(c) ? -addend : addend);

    uint sign = uint(sum >> 32) & SIGN;
    ulong magnitude = sign ? -sum : sum;
    uint high = magnitude >> 32;
    int zeros = (high ? 0 : 32) + __builtin_clz((high ? high : uint(magnitude)) | 1);
    int exponent = z.exponent + (lead > 0 ? lead : 0) + 3 - zeros;
    uint result = sum == 0 ? 0 : round_to_float(shift_sticky(magnitude << zeros, 38), exponent);

    // If the product is zero or an operand is not finite, only signs and kinds of number matter.
    float special = unit_of(a) * unit_of(b) + unit_of(c);
    bool no_product = (x.mantissa == 0) | (y.mantissa == 0);
    if (magnitude_of(special) >= INFINITE) return special;
    return !no_product ? as_type<float>(result | sign) : z.mantissa == 0 ? special : c;
}

} // namespace exact
