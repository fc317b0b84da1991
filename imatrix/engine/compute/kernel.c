/* The hot loops: rows times a weight matrix, sums of those rows, and attention.
 *
 * Written in the vector extensions of GCC and Clang, and compiled by kernel.py for the CPU that
 * runs it. With -DPAIRS a word is two BF16 values, multiplied as they are; else it is a float.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

/* A tile of TOKENS x WIDTH results stays in the registers, of which there are 32 or 16. */
#if LANES == 16 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define TOKENS 6
#define WIDTH (VECTORS * LANES)

/* A block of BLOCK rows x DEPTH words of the weight stays in the second-level cache. */
#ifndef DEPTH
#define DEPTH 1024
#endif
#ifndef BLOCK
#define BLOCK 64
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n) (((n) + WIDTH - 1) / WIDTH * WIDTH)
#define ALIGNED(scratch) (void *)(((uintptr_t)(scratch) + 63) & ~(uintptr_t)63)
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad){__VA_ARGS__})
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t quad __attribute__((vector_size(16), aligned(1), may_alias));
typedef void (*widen_row)(const void *row, float *into, int64_t count);

#ifdef PAIRS
typedef uint32_t word;
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#if defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
#define ADD_PRODUCT(sum, w, x) _mm512_dpbf16_ps(sum, (__m512bh)(w), (__m512bh)((words){0} + (x)))
#else /* What that instruction does, so that the rest can be tested on any CPU. */
#define HALF(w, x, f) ((floats)((w)f) * (floats)(((words){0} + (x)) f))
#define ADD_PRODUCT(sum, w, x) ((sum) + HALF(w, x, << 16) + HALF(w, x, &0xffff0000))
#endif
#else
typedef float word;
typedef floats words;
#define ADD_PRODUCT(sum, w, x) ((sum) + (w) * (x))
#endif

EXPORT int64_t scratch_bytes(void) { return 64 + 4 * DEPTH * (BLOCK + 4); }

EXPORT int has_bf16(void) {
#ifdef __AVX512BF16__
    return 1;
#else
    return 0;
#endif
}

/* Lays four rows of the weight down as four columns of a panel. */
static void pack(const char *const row[4], int64_t depth, word *panel) {
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        quad a = *(const quad *)(row[0] + 4 * k), b = *(const quad *)(row[1] + 4 * k);
        quad c = *(const quad *)(row[2] + 4 * k), d = *(const quad *)(row[3] + 4 * k);
        quad ab0 = SHUFFLE(a, b, 0, 4, 1, 5), ab1 = SHUFFLE(a, b, 2, 6, 3, 7);
        quad cd0 = SHUFFLE(c, d, 0, 4, 1, 5), cd1 = SHUFFLE(c, d, 2, 6, 3, 7);
        *(quad *)(panel + (k + 0) * WIDTH) = SHUFFLE(ab0, cd0, 0, 1, 4, 5);
        *(quad *)(panel + (k + 1) * WIDTH) = SHUFFLE(ab0, cd0, 2, 3, 6, 7);
        *(quad *)(panel + (k + 2) * WIDTH) = SHUFFLE(ab1, cd1, 0, 1, 4, 5);
        *(quad *)(panel + (k + 3) * WIDTH) = SHUFFLE(ab1, cd1, 2, 3, 6, 7);
    }
    for (; k < depth; k++)
        for (int r = 0; r < 4; r++) memcpy(panel + k * WIDTH + r, row[r] + 4 * k, 4);
}

INLINE void tile(const int tokens, const word *panel, int64_t depth, const word *const x[TOKENS],
                 float *const y[TOKENS], int64_t column, int64_t width, int add) {
    floats sum[TOKENS][VECTORS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sum[t][v] = (floats){0};
        __builtin_prefetch(y[t] + column, 1);
        __builtin_prefetch(y[t] + column + WIDTH - 1, 1);
    }
    for (int64_t k = 0; k < depth; k++) {
        const words *w = (const words *)(panel + k * WIDTH);
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sum[t][v] = ADD_PRODUCT(sum[t][v], w[v], x[t][k]);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        float edge[WIDTH], *into = y[t] + column;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (width < WIDTH) ((floats *)edge)[v] = sum[t][v];
            else if (add) ((floats *)into)[v] += sum[t][v];
            else ((floats *)into)[v] = sum[t][v];
        }
        if (width < WIDTH)
            for (int64_t i = 0; i < width; i++) into[i] = add ? into[i] + edge[i] : edge[i];
    }
}

/* y[t][column...] = x[t] . panel, or += if `add`, for the first `width` of the panel's columns. */
static void tiles(int tokens, const word *panel, int64_t depth, const word *const x[TOKENS],
                  float *const y[TOKENS], int64_t column, int64_t width, int add) {
#define TILE(t) case t: tile(t, panel, depth, x, y, column, width, add); break
    switch (tokens) { TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); }
}

/* Turns `height` rows into panels, by way of four rows of `widened`. */
static void pack_rows(const char *rows, int64_t stride, int64_t height, int64_t depth,
                      widen_row widen, float *widened, word *panels) {
    for (int64_t n = 0; n < ROUND_UP(height); n += 4) {
        const char *row[4];
        for (int r = 0; r < 4; r++) { /* The last row again fills the last panel. */
            row[r] = rows + MIN(n + r, height - 1) * stride;
            if (!widen) continue;
            widen(row[r], widened + r * depth, depth);
            row[r] = (const char *)(widened + r * depth);
        }
        pack(row, depth, panels + n / WIDTH * WIDTH * depth + n % WIDTH);
    }
}

/* y[outputs[i]] = weight . x[inputs[i]], for `count` rows of `length` words.
 *
 * The weight stays in its file's type, `unit` words to `unit_bytes` bytes, and is widened a block
 * at a time. Rows are gathered and scattered in place. Strides are in bytes.
 */
EXPORT
void multiply(const char *weight, int64_t weight_stride, int64_t features, int64_t length,
              widen_row widen, int64_t unit, int64_t unit_bytes,
              const char *x, int64_t x_stride, const int64_t *inputs,
              char *y, int64_t y_stride, const int64_t *outputs, int64_t count, char *scratch) {
    word *block = ALIGNED(scratch);
    float *widened = (float *)(block + BLOCK * DEPTH);
    int64_t units = length / unit, slices = (units + DEPTH / unit - 1) / (DEPTH / unit);
    int64_t step = (units + slices - 1) / slices * unit;

    for (int64_t k0 = 0; k0 < length; k0 += step) {
        int64_t depth = MIN(step, length - k0), bytes = depth / unit * unit_bytes;
        const char *slice = weight + k0 / unit * unit_bytes;
        for (int64_t n0 = 0; n0 < features; n0 += BLOCK) {
            int64_t height = MIN(BLOCK, features - n0);
            pack_rows(slice + n0 * weight_stride, weight_stride, height, depth, widen, widened, block);
            int64_t ahead = n0 + BLOCK, end = MIN(features, ahead + BLOCK);
            for (int64_t m = 0; m < count; m += TOKENS) {
                int tokens = MIN(TOKENS, count - m);
                const word *from[TOKENS];
                float *into[TOKENS];
                for (int t = 0; t < tokens; t++) {
                    from[t] = (const word *)(x + inputs[m + t] * x_stride) + k0;
                    into[t] = (float *)(y + outputs[m + t] * y_stride) + n0;
                }
                for (int64_t n = 0; n < height; n += WIDTH) {
                    /* A row of the next block arrives from memory while this tile is computed. */
                    for (int64_t i = 0; ahead < end && i < bytes; i += 64)
                        __builtin_prefetch(slice + ahead * weight_stride + i, 0, 2);
                    ahead++;
                    tiles(tokens, block + n * depth, depth, from, into, n, height - n, k0 > 0);
                }
            }
        }
    }
}

/* Adds the squares and the values of the rows x[inputs[i]] to two rows of doubles. */
EXPORT
void accumulate(const char *x, int64_t x_stride, const int64_t *inputs, int64_t count,
                int64_t length, double *restrict squares, double *restrict sums) {
    int64_t i = 0;
#define ROW(i) ((const float *)(x + inputs[i] * x_stride))
    for (; i + 4 <= count; i += 4) {
        const float *p = ROW(i), *q = ROW(i + 1), *r = ROW(i + 2), *s = ROW(i + 3);
        for (int64_t k = 0; k < length; k++) {
            double a = p[k], b = q[k], c = r[k], d = s[k];
            squares[k] += (a * a + b * b) + (c * c + d * d);
            sums[k] += (a + b) + (c + d);
        }
    }
    for (; i < count; i++) {
        const float *p = ROW(i);
        for (int64_t k = 0; k < length; k++) {
            squares[k] += (double)p[k] * p[k];
            sums[k] += p[k];
        }
    }
}

#ifndef PAIRS
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

/* e to the x, for x <= 0, as 2^n e^r with r small. NaN stays NaN. */
INLINE floats exponential(floats x) {
    floats rounded = x * 1.44269504f + 12582912.f; /* 1.5 * 2^23 leaves n in the low bits. */
    floats n = rounded - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
    floats power = (floats)(((ints)rounded - 0x4b400000 + 127) << 23);
    return (floats)((ints)((1 + r * (1 + r * (0.5f + r * tail))) * power) & ~(x < -87.f));
}

/* Scores [begin, end) become weights, which are 0 outside `span`. Returns their sum. */
static float weigh(float *scores, int64_t begin, int64_t end, const int64_t span[2], float scale) {
    for (int64_t i = begin; i < span[0]; i++) scores[i] = -INFINITY;
    for (int64_t i = span[1]; i < end; i++) scores[i] = -INFINITY;
    floats *first = (floats *)(scores + begin), *last = (floats *)(scores + end);
    floats tops = *first, sums = {0};
    for (floats *s = first; s < last; s++) {
        ints more = *s > tops;
        tops = (floats)(((ints)*s & more) | ((ints)tops & ~more));
    }
    float top = tops[0], sum = 0;
    for (int i = 1; i < LANES; i++) top = MAX(top, tops[i]);
    for (floats *s = first; s < last; s++) sums += *s = exponential((*s - top) * scale);
    for (int i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

EXPORT int64_t attention_bytes(int64_t keys, int64_t length, int64_t width) {
    return 64 + 4 * (ROUND_UP(keys) * (length + ROUND_UP(width) + TOKENS) + 4 * length + ROUND_UP(width));
}

/* softmax(scale q . k) . v for some heads that share k and v. Query i sees the keys spans[i]. */
EXPORT
void attend(const char *q, int64_t q_stride, int64_t q_head, int64_t queries, int64_t heads,
            int64_t length, const char *k, int64_t k_stride, int64_t keys,
            const char *v, int64_t v_stride, int64_t width,
            widen_row widen, const int64_t (*spans)[2], float scale,
            char *y, int64_t y_stride, int64_t y_head, char *scratch) {
    int64_t padded = ROUND_UP(keys);
    float *k_panels = ALIGNED(scratch), *v_panels = k_panels + padded * length;
    float *scores = v_panels + padded * ROUND_UP(width), *widened = scores + padded * TOKENS;
    pack_rows(k, k_stride, keys, length, widen, widened, k_panels);
    memset(widened, 0, 4 * ROUND_UP(width));
    for (int64_t key = 0; key < keys; key++) {
        widen(v + key * v_stride, widened, width);
        for (int64_t n = 0; n < width; n += WIDTH)
            memcpy(v_panels + n * keys + key * WIDTH, widened + n, 4 * WIDTH);
    }
    for (int64_t head = 0; head < heads; head++)
        for (int64_t m = 0; m < queries; m += TOKENS) {
            int tokens = MIN(TOKENS, queries - m);
            const float *from[TOKENS];
            float *rows[TOKENS], *into[TOKENS], sums[TOKENS];
            int64_t low = keys, high = 0;
            for (int t = 0; t < tokens; t++) {
                from[t] = (const float *)(q + head * q_head + (m + t) * q_stride);
                into[t] = (float *)(y + head * y_head + (m + t) * y_stride);
                rows[t] = scores + t * padded;
                low = MIN(low, spans[m + t][0]), high = MAX(high, spans[m + t][1]);
            }
            int64_t begin = low / WIDTH * WIDTH;
            for (int64_t n = begin; n < high; n += WIDTH)
                tiles(tokens, k_panels + n * length, length, from, rows, n, WIDTH, 0);
            for (int t = 0; t < tokens; t++) {
                sums[t] = weigh(rows[t], begin, ROUND_UP(high), spans[m + t], scale);
                from[t] = rows[t] + low;
            }
            for (int64_t n = 0; n < width; n += WIDTH)
                tiles(tokens, v_panels + n * keys + low * WIDTH, high - low, from, into, n, width - n, 0);
            for (int t = 0; t < tokens; t++)
                for (int64_t n = 0; n < width; n++) into[t][n] *= 1 / sums[t];
        }
}
#endif
