/* A quantized weight's blocks as plain integers. The layouts are those of ggml-common.h. */

#define SLICE 256 /* Columns that are unpacked together. */

typedef int8_t bytes32 __attribute__((vector_size(32), aligned(1), may_alias));

/* A weight is `d * scale * code - dmin * min`, where each group has a scale and a min. */
typedef struct {
    int block, bytes, group, largest; /* `largest` bounds the size of a code. */
    int has_mins;
} format;

/* One row's slice. The small blocks have a `d` each, and the large ones `d` and then `dmin`. */
typedef struct {
    int8_t codes[SLICE];
    int32_t scales[16];
    int16_t mins[16];
    float d[8];
} unpacked;

/* Adds numbers that fill the low bits of `run` bytes, then their next bits, then the next bytes. */
INLINE void add_bits(int8_t *restrict into, const uint8_t *restrict from, int count, int run,
                     int width, int up) {
    UNROLLED for (int turn = 0; turn < count / run; turn++) {
        const uint8_t *bytes = from + turn / (8 / width) * run;
        _Pragma("GCC unroll 1") for (int i = 0; i < run; i++)
            into[turn * run + i] += (bytes[i] >> turn % (8 / width) * width & ((1 << width) - 1)) << up;
    }
}

INLINE float half_at(const uint8_t *from) {
    uint16_t half;
    memcpy(&half, from, 2);
    return _cvtsh_ss(half);
}

INLINE void to_uneven_levels(int8_t *codes, int count) {
    __m128i levels = _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
    for (__m128i *some = (__m128i *)codes; some < (__m128i *)(codes + count); some++)
        _mm_storeu_si128(some, _mm_shuffle_epi8(levels, _mm_loadu_si128(some)));
}

INLINE void six_bit_scales(const uint8_t *from, unpacked *into) {
    into->d[0] = half_at(from), into->d[1] = half_at(from + 2);
    UNROLLED for (int g = 0; g < 4; g++) {
        int scale = from[4 + g], min = from[8 + g], both = from[12 + g];
        into->scales[g] = scale & 63, into->scales[4 + g] = (both & 15) | scale >> 6 << 4;
        into->mins[g] = min & 63, into->mins[4 + g] = both >> 4 | min >> 6 << 4;
    }
}

/* A type's format, and the code that unpacks block `n` of a slice. Its codes start at `least`. */
#define TYPE(name, least, ...) \
    static const format name = {__VA_ARGS__}; \
    INLINE void fields_##name(const uint8_t *from, unpacked *into, int8_t *codes, int n); \
    static void unpack_##name(const uint8_t *restrict from, unpacked *restrict into, int blocks) { \
        for (int n = 0; n < blocks; n++, from += name.bytes) { \
            memset(into->codes + n * name.block, least, name.block); \
            fields_##name(from, into, into->codes + n * name.block, n); \
        } \
    } \
    INLINE void fields_##name(const uint8_t *from, unpacked *into, int8_t *codes, int n)

TYPE(Q4_0, -8, 32, 18, 32, 8) {
    into->d[n] = half_at(from);
    add_bits(codes, from + 2, 32, 16, 4, 0);
}

TYPE(IQ4_NL, 0, 32, 18, 32, 127) {
    into->d[n] = half_at(from);
    add_bits(codes, from + 2, 32, 16, 4, 0);
    to_uneven_levels(codes, 32);
}

TYPE(Q5_0, -16, 32, 22, 32, 16) {
    into->d[n] = half_at(from);
    add_bits(codes, from + 6, 32, 16, 4, 0);
    int32_t highs;
    memcpy(&highs, from + 2, 4);
    /* Each code gets the byte that has its high bit, and then looks for that bit. */
    __m256i places = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(highs), places);
    __m256i bits = _mm256_set1_epi64x(0x8040201008040201);
    *(bytes32 *)codes += (bytes32)_mm256_cmpeq_epi8(bytes & bits, bits) & 16;
}

TYPE(Q8_0, 0, 32, 34, 32, 128) {
    into->d[n] = half_at(from);
    memcpy(codes, from + 2, 32);
}

TYPE(Q2_K, 0, 256, 84, 16, 3, 1) {
    into->d[0] = half_at(from + 80), into->d[1] = half_at(from + 82);
    for (int g = 0; g < 16; g++) into->scales[g] = from[g] & 15, into->mins[g] = from[g] >> 4;
    add_bits(codes, from + 16, 256, 32, 2, 0);
}

TYPE(Q3_K, -4, 256, 110, 16, 4) {
    into->d[0] = half_at(from + 108);
    UNROLLED for (int g = 0; g < 16; g++)
        into->scales[g] = (from[96 + g % 8] >> g / 8 * 4 & 15) + (from[104 + g % 4] >> g / 4 * 2 & 3) * 16 - 32;
    add_bits(codes, from + 32, 256, 32, 2, 0);
    add_bits(codes, from, 256, 32, 1, 2);
}

TYPE(Q4_K, 0, 256, 144, 32, 15, 1) {
    six_bit_scales(from, into);
    add_bits(codes, from + 16, 256, 32, 4, 0);
}

TYPE(Q5_K, 0, 256, 176, 32, 31, 1) {
    six_bit_scales(from, into);
    add_bits(codes, from + 48, 256, 32, 4, 0);
    add_bits(codes, from + 16, 256, 32, 1, 4);
}

TYPE(Q6_K, -32, 256, 210, 16, 32) {
    into->d[0] = half_at(from + 208);
    for (int g = 0; g < 16; g++) into->scales[g] = (int8_t)from[192 + g];
    add_bits(codes, from, 256, 64, 4, 0);
    add_bits(codes, from + 128, 256, 32, 2, 4);
}

TYPE(IQ4_XS, 0, 256, 136, 32, 127) {
    into->d[0] = half_at(from);
    UNROLLED for (int g = 0; g < 8; g++)
        into->scales[g] = (from[4 + g / 2] >> g % 2 * 4 & 15) + (from[2 + g / 4] >> g % 4 * 2 & 3) * 16 - 32;
    add_bits(codes, from + 8, 256, 16, 4, 0);
    to_uneven_levels(codes, 256);
}
