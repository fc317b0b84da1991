/* Sums of the outer products of rows, in float32 or in 16 bits. Nothing is transposed: a panel
 * holds WIDTH columns of all rows, and a word holds PER_WORD rows of one column. */
#if LANES == 16 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define WIDTH (VECTORS * LANES)
#define STRIP 256 /* Columns that are worked on together. */
#define RUN 256   /* Rows that share a scale in each column. */
#define DEPTH (RUN / PER_WORD)
#define HELD (256 / DEPTH) /* Runs whose panels stay in the cache together. */
#define UNROLL(i, count) UNROLLED for (int i = 0; i < (count); i++)

typedef struct {
    word values[DEPTH][WIDTH];
    float scales[WIDTH];
} panel;

EXPORT int64_t panels_bytes(int64_t rows, int64_t columns) {
    return DIVIDE_UP(rows, RUN) * DIVIDE_UP(columns, WIDTH) * sizeof(panel);
}

/* The columns from `first`, STRIP of them, of the rows at data + starts[i], times factors[i].
 * `columns` is a multiple of 32. */
EXPORT void pack_strip(const char *data, const int64_t *starts, const float *factors, int64_t rows,
                       int64_t columns, int64_t first, panel *panels) {
    const int64_t runs = DIVIDE_UP(rows, RUN), vectors = MIN(STRIP, columns - first) / LANES;
    panels += first / WIDTH * runs;
    for (int64_t run = 0; run < runs; run++, starts += RUN, factors += RUN, rows -= RUN) {
        const int64_t count = MIN(RUN, rows);
#define ROW(i) ((const floats *)(data + starts[i]) + first / LANES)
#define PANEL(v) panels[(v) / VECTORS * runs + run]
#define PLACE(array, v) ((words *)(array) + (v) % VECTORS)
        if (count < RUN || vectors % VECTORS)
            for (int64_t v = 0; v < vectors; v += VECTORS) memset(&PANEL(v), 0, sizeof(panel));
#ifdef INT16
        floats inverse[STRIP / LANES] = {0};
        for (int64_t i = 0; i < count; i++)
            for (int64_t v = 0; v < vectors; v++) {
                floats x = ROW(i)[v] * factors[i];
                inverse[v] += x * x;
            }
        for (int64_t v = 0; v < vectors; v++) {
            floats scale; /* A sum is at most the product of two lengths, and so under 2^30. */
            for (int l = 0; l < LANES; l++) scale[l] = sqrtf(inverse[v][l] + 1e-36f) / 32740;
            *PLACE(PANEL(v).scales, v) = (words)scale;
            inverse[v] = 1 / scale;
        }
        for (int64_t i = 0; i < count; i += 2) {
            const int64_t next = MIN(i + 1, count - 1);
            const floats *even = ROW(i), *odd = ROW(next);
            const float factor = factors[i], next_factor = next > i ? factors[next] : 0;
            for (int64_t v = 0; v < vectors; v++) {
                /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
                words low = (words)(even[v] * factor * inverse[v] + 12582912.f);
                words high = (words)(odd[v] * next_factor * inverse[v] + 12582912.f);
                *PLACE(PANEL(v).values[i / 2], v) = (low & 0xffff) | high << 16;
            }
        }
#else
        for (int64_t v = 0; v < vectors; v++) *PLACE(PANEL(v).scales, v) = (words)((floats){0} + 1);
        for (int64_t i = 0; i < count; i++)
            for (int64_t v = 0; v < vectors; v++)
                *PLACE(PANEL(v).values[i], v) = (words)(ROW(i)[v] * factors[i]);
#endif
    }
}

/* `height` columns of a, from `top`, times all of b, into as many rows of `total`. */
INLINE void add_tile(const int height, const panel *a, int top, const panel *b, int64_t depth,
                     float *total, int64_t stride, int vectors) {
#ifdef INT16
    ints sum[6][VECTORS];
#else
    floats sum[6][VECTORS];
#endif
    UNROLL(t, height) UNROLL(v, VECTORS) sum[t][v] = (__typeof__(sum[t][v])){0};
    const word *x = a->values[0] + top;
    const words *w = (const words *)b->values, *end = w + depth * VECTORS;
    _Pragma("GCC unroll 1") do {
        UNROLL(t, height) UNROLL(v, VECTORS)
            sum[t][v] = (__typeof__(sum[t][v]))ADD_PRODUCT(sum[t][v], w[v], x[t]);
        x += WIDTH, w += VECTORS;
    } while (w < end);
    UNROLL(t, height) UNROLL(v, VECTORS) {
#ifdef INT16
        floats part = AS_FLOATS(sum[t][v]) * ((const floats *)b->scales)[v] * a->scales[top + t];
#else
        floats part = sum[t][v];
#endif
        if (v < vectors) ((floats *)(total + (top + t) * stride))[v] += part;
    }
}

/* Adds to `total` the first `height` columns of a times the STRIP columns of b from `first`. */
EXPORT void add_strip(const panel *a, const panel *b, int64_t rows, int64_t height, int64_t columns,
                      int64_t first, float *total) {
    const int64_t runs = DIVIDE_UP(rows, RUN), last = MIN(columns, first + STRIP);
    for (int64_t held = 0; held < runs; held += HELD)
        for (int64_t m = 0; m < height; m += WIDTH)
            for (int64_t n = first; n < last; n += WIDTH) {
                if (a == b && n < m) continue; /* The sum is symmetric. */
                float *into = total + m * columns + n;
                const int vectors = MIN(WIDTH, last - n) / LANES, tall = MIN(WIDTH, height - m);
                for (int64_t run = held; run < MIN(runs, held + HELD); run++) {
                    const panel *x = a + m / WIDTH * runs + run, *w = b + n / WIDTH * runs + run;
                    const int64_t depth = DIVIDE_UP(MIN(RUN, rows - run * RUN), PER_WORD);
                    for (int top = 0; top < tall; top += 16) {
                        if (WIDTH == 8) {
                            add_tile(4, x, 0, w, depth, into, columns, vectors);
                            add_tile(4, x, 4, w, depth, into, columns, vectors);
                        } else {
                            add_tile(6, x, top, w, depth, into, columns, vectors);
                            add_tile(5, x, top + 6, w, depth, into, columns, vectors);
                            add_tile(5, x, top + 11, w, depth, into, columns, vectors);
                        }
                    }
                }
            }
}
