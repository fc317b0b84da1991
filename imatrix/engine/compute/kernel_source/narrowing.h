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
                       group *restrict groups, int bias) {
    for (int64_t k = 0; k < length; k += GROUP) groups[k / GROUP].scale = scale_of(values + k, MIN(GROUP, length - k));
    for (int64_t k = 0; k < length; k += 32) {
        float inverse = 1 / groups[k / GROUP].scale;
        int32_t sum = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < 32; i++) {
            /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
            union { float value; int32_t bits; } rounded = {values[k + i] * inverse + 12582912.f};
            codes[k + i] = (code)(rounded.bits + bias);
            sum += (int16_t)rounded.bits;
        }
        groups[k / GROUP].start = -BIAS * sum;
    }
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
        narrow_row((const float *)x, length, (code *)into, (group *)((code *)into + length), 0);
#else
        for (int64_t k = 0; k < length; k++) ((uint16_t *)into)[k] = as_bf16(((const word *)x)[k]) >> 16;
#endif
    }
}
#endif
