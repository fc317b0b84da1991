/* Sums of the outer products of rows, in float32 or in 8 bits. Nothing is transposed: a panel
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
#define STAGED ((STRIP + 16) / LANES) /* Vectors between rows, so that they fall into different sets. */
#define UNROLL(i, count) UNROLLED for (int i = 0; i < (count); i++)

typedef struct {
    word values[DEPTH][WIDTH];
#ifdef INT8
    word raised[DEPTH][WIDTH]; /* By BIAS, for the side that the instruction takes as unsigned. */
    word starts[WIDTH];        /* What takes that away from a sum. */
    float scales[WIDTH];
#endif
} panel;

#ifdef IN_HALVES
typedef halves sums;
#define WHOLE(sum) (ints)X86(madd_epi16)(RAW(sum), X86(set1_epi16)(1))
#else
typedef ints sums;
#define WHOLE(sum) (sum)
#endif

#ifdef INT8
#define LARGEST 90
/* A sum is at most the product of two lengths, and rounding 128 values adds under 6 to each. */
#define LONGEST 175

/* Each half of a word's rows is summed apart, so each has its own length. */
INLINE void narrow_run(const floats (*values)[STAGED], int64_t v, panel *into) {
    floats squares[2] = {{0}}, top = {0};
    for (int i = 0; i < RUN; i += 4)
        UNROLL(k, 4) {
            floats square = values[i + k][v] * values[i + k][v];
            squares[k / 2] += square;
            top = larger(top, square);
        }
    floats length = larger(squares[0], squares[1]) / (LONGEST * LONGEST);
    floats scale = roots(larger(top / (LARGEST * LARGEST), length) + 1e-36f);
    floats inverse = 1 / scale;
    words starts[2] = {{0}};
    for (int i = 0; i < RUN; i += 4) {
        words codes = {0}, raised = {0};
        UNROLL(k, 4) {
            words code = (words)(values[i + k][v] * inverse + ROUNDER) - 0x4b400000;
            starts[k / 2] -= code * BIAS;
            codes |= (code & 0xff) << 8 * k;
            raised |= ((code + BIAS) & 0xff) << 8 * k;
        }
        ((words *)into->values[i / 4])[v % VECTORS] = codes;
        ((words *)into->raised[i / 4])[v % VECTORS] = raised;
    }
#ifdef IN_HALVES
    ((words *)into->starts)[v % VECTORS] = (starts[0] & 0xffff) | starts[1] << 16;
#else
    ((words *)into->starts)[v % VECTORS] = starts[0] + starts[1];
#endif
    /* A value that is not finite in either half must show in the sums. */
    ((floats *)into->scales)[v % VECTORS] = scale + 0 * (squares[0] + squares[1]);
}
#endif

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
        floats values[RUN][STAGED];
        for (int64_t i = 0; i < count; i++) {
            const floats *row = (const floats *)(data + starts[i]) + first / LANES;
            for (int64_t v = 0; v < vectors; v++) values[i][v] = row[v] * factors[i];
        }
        memset(values + count, 0, (RUN - count) * sizeof *values);
        if (vectors % VECTORS) memset(panels + vectors / VECTORS * runs + run, 0, sizeof(panel));
        for (int64_t v = 0; v < vectors; v++) {
            panel *into = panels + v / VECTORS * runs + run;
#ifdef INT8
            narrow_run(values, v, into);
#else
            for (int i = 0; i < RUN; i++) ((floats *)into->values[i])[v % VECTORS] = values[i][v];
#endif
        }
    }
}

/* `height` columns of a, from `top`, times all of b, into as many rows of `total`. */
INLINE void add_tile(const int height, const panel *a, int top, const panel *b, int64_t depth,
                     float *total, int64_t stride, int vectors) {
#ifdef INT8
    sums sum[6][VECTORS];
    UNROLL(t, height) UNROLL(v, VECTORS) sum[t][v] = (sums)EVERY(a->starts[top + t]);
    const words *w = (const words *)b->raised;
#else
    floats sum[6][VECTORS] = {{{0}}};
    const words *w = (const words *)b->values;
#endif
    const words *end = w + depth * VECTORS;
    const word *x = a->values[0] + top;
    _Pragma("GCC unroll 1") do {
        UNROLL(t, height) UNROLL(v, VECTORS)
            sum[t][v] = (__typeof__(sum[t][v]))ADD_PRODUCT(sum[t][v], w[v], x[t]);
        x += WIDTH, w += VECTORS;
    } while (w < end);
    UNROLL(t, height) UNROLL(v, VECTORS) {
#ifdef INT8
        floats part = AS_FLOATS(WHOLE(sum[t][v])) * ((const floats *)b->scales)[v] * a->scales[top + t];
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
