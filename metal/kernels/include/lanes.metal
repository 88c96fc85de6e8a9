// Which elements of a matrix a lane holds, in Apple's matrix unit and tensor unit alike.
//
// Eight lines have four lanes each, and a lane's place says which quarter of the line is its own.
// Apple does not document this; MLX relies on it too, and the self-check confirms it.
namespace bonsai {

inline uint line_of(uint lane) {
    return ((lane / 4) & 4) + lane / 2 % 4;
}

inline uint place_of(uint lane) {
    return ((lane / 4) & 2) + lane % 2;
}

} // namespace bonsai
