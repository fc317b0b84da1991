/* Floats as the narrower numbers of an arithmetic. Lengths are multiples of 32. */
#ifndef FLOAT32

#ifdef GROUP
/* A group's values are its codes times `scale`. A row's groups follow its codes. */
typedef struct { float scale; int32_t start; } __attribute__((may_alias)) group;

/* The scale at which no code and no sum of a group's products overflows. NaN stays NaN. */
INLINE float scale_of(const float *values, int64_t count) {
#ifdef INT16
    /* A dot product is at most the product of the two lengths, and so under 2^30. */
    return sqrtf(dot(values, values, count) + 1e-36f) / 32760;
#else
    union { int32_t bits; float value; } top = {1 << 27};
    _Pragma("GCC unroll 1")
    for (int k = 0; k < GROUP; k++) top.bits = MAX(top.bits, (int32_t)(((const word *)values)[k] & INT32_MAX));
    return top.value / 127;
#endif
}

INLINE void narrow_row(const float *restrict values, int64_t length, code *restrict codes,
                       group *restrict groups) {
    for (int64_t k = 0; k < length; k += GROUP) groups[k / GROUP].scale = scale_of(values + k, MIN(GROUP, length - k));
    for (int64_t k = 0; k < length; k += 32) {
        float inverse = 1 / groups[k / GROUP].scale;
        int32_t sum = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < 32; i++) {
            union { float value; int32_t bits; } rounded = {values[k + i] * inverse + ROUNDER};
            codes[k + i] = (code)rounded.bits;
            sum += (int16_t)rounded.bits;
        }
        groups[k / GROUP].start = -BIAS * sum;
    }
}

/* Value `i` of each lane, where a word holds one float or two values in BF16. */
INLINE floats value_at(const int held, const words *from, int i) {
    if (held == 1) return (floats)from[i];
    if (i % 2) return (floats)(from[i / 2] & 0xffff0000);
    return (floats)(from[i / 2] << 16);
}

/* What `narrow_row` makes of a group of each of LANES rows, laid down as columns `stride` words wide.
 *
 * The rows are turned first, so that each has a lane and no sum crosses a vector. Returns the scales.
 */
INLINE floats narrow_lanes(const int held, const char *const row[LANES], int64_t length, word *codes,
                           int64_t stride) {
    words turned[GROUP];
    for (int64_t k = 0; k < length / held; k += LANES) {
        words square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(const words *)(row[r] + 4 * k);
        transpose(square);
        UNROLLED for (int r = 0; r < LANES; r++) turned[k + r] = square[r];
    }
#define EACH_STEP(step) for (const words *from = turned; from < turned + length / held; from += (step) / held)
#ifdef INT16
    floats sums[LANES] = {{0}};
    EACH_STEP(LANES)
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] += value_at(held, from, i) * value_at(held, from, i);
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    floats scales = roots(sums[0] + 1e-36f) / 32760;
#else
    ints top = (ints)EVERY(1 << 27);
    EACH_STEP(1) top = larger_ints((ints)*from & INT32_MAX, top);
    floats scales = (floats)top / 127;
#endif
    floats inverses = 1 / scales;
    EACH_STEP(PER_WORD) {
        words joined = {0};
        UNROLLED for (int i = 0; i < PER_WORD; i++) {
            words rounded = (words)(value_at(held, from, i) * inverses + ROUNDER);
            joined |= (rounded & (UINT32_MAX >> (32 - 32 / PER_WORD))) << 32 / PER_WORD * i;
        }
        *(words *)codes = joined ^ BIAS * 0x01010101u;
        codes += stride;
    }
    return scales;
}

EXPORT int64_t narrow_bytes(int64_t length) {
    return DIVIDE_UP(length * sizeof(code) + DIVIDE_UP(length, GROUP) * sizeof(group), 64) * 64;
}
#else
EXPORT int64_t narrow_bytes(int64_t length) { return 2 * length + 64; }
#endif

/* The rows of a product's input, each into `narrow_bytes`. */
EXPORT void narrow(const char *x, int64_t x_stride, int64_t count, int64_t length, char *into) {
    for (int64_t row = 0; row < count; row++, x += x_stride, into += narrow_bytes(length)) {
#ifdef GROUP
        narrow_row((const float *)x, length, (code *)into, (group *)((code *)into + length));
#else
        for (int64_t k = 0; k < length; k++) ((uint16_t *)into)[k] = as_bf16(((const word *)x)[k]) >> 16;
#endif
    }
}
#endif
