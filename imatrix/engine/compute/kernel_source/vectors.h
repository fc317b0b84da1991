/* The kernel's vectors, and the one instruction that each of its arithmetics rests on.
 *
 * It is written in the vector extensions of GCC and Clang, and kernel.py compiles it for the CPU
 * that runs it. A word of 32 bits holds one float, or with -DBF16, -DINT16 or -DINT8 as many of
 * those as fit. ADD_PRODUCT multiplies a vector of words by one word, and adds up within each.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ALIGNED(scratch) (void *)(((uintptr_t)(scratch) + 63) & ~(uintptr_t)63)

typedef float floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t word __attribute__((may_alias));
typedef void (*widen_row)(const void *row, float *into, int64_t count);
#define EVERY(x) ((words){0} + (x))
#define ROUNDER 12582912.f /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */

#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#define RAW(v) ((__m512i)(v))
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define RAW(v) ((__m256i)(v))
#endif
#if defined(X86) && defined(__AVX512VNNI__)
#define VNNI(name) X86(name##_epi32)
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI(name) X86(name##_avx_epi32)
#endif

/* Where a CPU lacks the instruction, EMULATED arithmetic lets the rest be tested on it. */
#if defined(BF16)
#define PER_WORD 2
#if LANES == 16 && defined(__AVX512BF16__)
#define ADD_PRODUCT(sum, w, x) _mm512_dpbf16_ps(sum, (__m512bh)(w), (__m512bh)EVERY(x))
#elif LANES == 4 && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define ADD_PRODUCT(sum, w, x) vbfdotq_f32(sum, (bfloat16x8_t)(w), (bfloat16x8_t)EVERY(x))
#else
#define EMULATED
#define HALF(w, x, f) ((floats)((w)f) * (floats)(EVERY(x) f))
#define ADD_PRODUCT(sum, w, x) ((sum) + HALF(w, x, << 16) + HALF(w, x, &0xffff0000))
#endif

#elif defined(INT16)
#define PER_WORD 2
#define GROUP 256 /* Columns that share a scale. */
typedef int16_t code;
#if defined(VNNI)
#define ADD_PRODUCT(sum, w, x) VNNI(dpwssd)(RAW(sum), RAW(w), RAW(EVERY(x)))
#elif defined(X86)
#define ADD_PRODUCT(sum, w, x) ((sum) + (ints)X86(madd_epi16)(RAW(w), RAW(EVERY(x))))
#else
#define EMULATED
#define PART(w, x, n) (((ints)((w) << n) >> 16) * ((int32_t)((x) << n) >> 16))
#define ADD_PRODUCT(sum, w, x) ((sum) + PART(w, x, 0) + PART(w, x, 16))
#endif

#elif defined(INT8)
#define PER_WORD 4
#define GROUP 32 /* As in Q8_0. */
typedef int8_t code;
#if defined(VNNI)
#define BIAS 128 /* It takes unsigned weights, so a sum starts at -128 times that of the inputs. */
#define ADD_PRODUCT(sum, w, x) VNNI(dpbusd)(RAW(sum), RAW(w), RAW(EVERY(x)))
#elif defined(X86) && defined(SMALL_SUMS)
/* For codes within 90 of zero, whose sums fit in each half of a word. They may wrap on the way. */
#define IN_HALVES
#define BIAS 90
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
#define ADD_PRODUCT(sum, w, x) ((sum) + (halves)X86(maddubs_epi16)(RAW(w), RAW(EVERY(x))))
#elif LANES == 8 && defined(X86)
#define TOKENS 4 /* Moving the weights' signs to the inputs takes registers. */
#define PAIRS(w, x) X86(maddubs_epi16)(X86(abs_epi8)(w), X86(sign_epi8)(RAW(EVERY(x)), w))
#define ADD_PRODUCT(sum, w, x) ((sum) + (ints)X86(madd_epi16)(PAIRS(RAW(w), x), X86(set1_epi16)(1)))
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#define ADD_PRODUCT(sum, w, x) vdotq_s32(sum, (int8x16_t)(w), (int8x16_t)EVERY(x))
#else
#define EMULATED
#define PART(w, x, n) (((ints)((w) << n) >> 24) * ((int32_t)((x) << n) >> 24))
#define ADD_PRODUCT(sum, w, x) ((sum) + PART(w, x, 0) + PART(w, x, 8) + PART(w, x, 16) + PART(w, x, 24))
#endif

#else
#define FLOAT32
#define PER_WORD 1
#define ADD_PRODUCT(sum, w, x) ((sum) + (floats)(w) * (floats)EVERY(x))
#endif

#ifndef BIAS
#define BIAS 0
#endif

EXPORT int is_emulated(void) {
#ifdef EMULATED
    return 1;
#else
    return 0;
#endif
}

#if defined(__clang__) || __GNUC__ >= 9
#define AS_FLOATS(v) __builtin_convertvector(v, floats)
#else
#define AS_FLOATS(v) ({ floats f; for (int i = 0; i < LANES; i++) f[i] = (v)[i]; f; })
#endif

#define ZIP4(i) i, i + LANES, i + 1, i + 1 + LANES
#if LANES == 16
#define ZIP(i) ZIP4(i), ZIP4(i + 2), ZIP4(i + 4), ZIP4(i + 6)
#elif LANES == 8
#define ZIP(i) ZIP4(i), ZIP4(i + 2)
#else
#define ZIP(i) ZIP4(i)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* A float's bits, rounded to the nearest BF16 and to even, in the upper half. NaN stays NaN. */
INLINE uint32_t as_bf16(uint32_t bits) {
    return (bits & INT32_MAX) > 0x7f800000 ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

INLINE void transpose(words square[LANES]) {
#if LANES == 8 /* AVX zips each half of a vector by itself, so the halves change places only once. */
    words halves[8], zipped[8];
    UNROLLED for (int i = 0; i < 4; i++) {
        halves[i] = SHUFFLE(square[i], square[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        halves[i + 4] = SHUFFLE(square[i], square[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#define ZIP_HALVES(from, into) UNROLLED for (int i = 0; i < 4; i++) { \
        words a = from[i + (i & 2)], b = from[i + (i & 2) + 2]; \
        into[2 * i] = SHUFFLE(a, b, ZIP4(0), ZIP4(4)); \
        into[2 * i + 1] = SHUFFLE(a, b, ZIP4(2), ZIP4(6)); }
    ZIP_HALVES(halves, zipped)
    ZIP_HALVES(zipped, square)
#else
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        words zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(LANES / 2));
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
#endif
}

/* In each lane. Beside a NaN it is `b`. */
INLINE floats larger(floats a, floats b) {
#if LANES == 8 && defined(__AVX__)
    return __builtin_ia32_maxps256(a, b);
#else
    ints more = a > b;
    return (floats)(((ints)a & more) | ((ints)b & ~more));
#endif
}

INLINE floats smaller(floats a, floats b) {
#if LANES == 8 && defined(__AVX__)
    return __builtin_ia32_minps256(a, b);
#else
    ints less = a < b;
    return (floats)(((ints)a & less) | ((ints)b & ~less));
#endif
}

INLINE words smaller_words(words a, words b) {
#ifdef X86
    return (words)X86(min_epu32)(RAW(a), RAW(b));
#else
    words less = (words)(a < b);
    return (a & less) | (b & ~less);
#endif
}

INLINE ints larger_ints(ints a, ints b) {
#if LANES == 8 && defined(X86)
    return (ints)X86(max_epi32)(RAW(a), RAW(b));
#else
    ints more = a > b;
    return (a & more) | (b & ~more);
#endif
}

/* Each round joins every lane with the one that is half as far away as in the last. */
#define FOUR(i, far) (i) ^ (far), ((i) + 1) ^ (far), ((i) + 2) ^ (far), ((i) + 3) ^ (far)
#if LANES == 16
#define LANES_FROM(far) FOUR(0, far), FOUR(4, far), FOUR(8, far), FOUR(12, far)
#elif LANES == 8
#define LANES_FROM(far) FOUR(0, far), FOUR(4, far)
#else
#define LANES_FROM(far) FOUR(0, far)
#endif
#define ROUND(join, v, far) if (far < LANES) v = join(v, SHUFFLE(v, v, LANES_FROM(far % LANES)))
#define REDUCE(join, v) ROUND(join, v, 8); ROUND(join, v, 4); ROUND(join, v, 2); ROUND(join, v, 1)
#define PLUS(a, b) ((a) + (b))

INLINE float total(floats v) {
    REDUCE(PLUS, v);
    return v[0];
}

INLINE float largest(floats v) {
    REDUCE(larger, v);
    return v[0];
}

INLINE floats roots(floats v) {
    union { floats all; float each[LANES]; } lanes = {v};
    _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) lanes.each[i] = sqrtf(lanes.each[i]);
    return lanes.all;
}

static inline float dot(const float *a, const float *b, int64_t length) {
    floats sum = {0};
    for (int64_t k = 0; k < length; k += LANES)
        sum += *(const floats *)(a + k) * *(const floats *)(b + k);
    return total(sum);
}
