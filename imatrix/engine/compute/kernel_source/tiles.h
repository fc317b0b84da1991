/* A few tokens times a panel: WIDTH rows of a weight, laid down as columns. */

/* A tile of TOKENS x WIDTH results stays in the registers, of which there are 32 or 16. */
#if LANES == 16 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#ifndef TOKENS
#define TOKENS 6
#endif
#define WIDTH (VECTORS * LANES)
#define ROUND_UP(n) (DIVIDE_UP(n, WIDTH) * WIDTH)
#define EACH_SUM UNROLLED for (int t = 0; t < tokens; t++) UNROLLED for (int v = 0; v < VECTORS; v++)

typedef struct {
    int tokens;
    const word *x[TOKENS];
    float *y[TOKENS];
#ifdef GROUP
    const group *groups[TOKENS];
#endif
    /* Weights that are needed next arrive from memory meanwhile, `pace` bytes for each word. */
    const char *ahead;
    int64_t pace;
} batch;

/* Lays LANES rows down as columns of a panel. */
static void pack(const char *const row[LANES], int64_t depth, word *panel) {
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        words square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(const words *)(row[r] + 4 * k);
        transpose(square);
        UNROLLED for (int r = 0; r < LANES; r++) *(words *)(panel + (k + r) * WIDTH) = square[r];
    }
    for (; k < depth; k++)
        for (int r = 0; r < LANES; r++) memcpy(panel + k * WIDTH + r, row[r] + 4 * k, 4);
}

INLINE void tile(const int tokens, batch *b, const word *panel, const float *scales, int64_t depth,
                 int64_t column, int64_t width, int add) {
    floats result[TOKENS][VECTORS];
    const char *ahead = b->ahead;
    const int64_t pace = b->pace;
    const word *x[TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) x[t] = b->x[t];
    EACH_SUM {
        result[t][v] = (floats){0};
        __builtin_prefetch(b->y[t] + column + v * LANES, 1);
    }
#define ADD_PRODUCTS(sum, k) { \
        const words *w = (const words *)(panel + (k) * WIDTH); \
        __builtin_prefetch(ahead += pace, 0, 2); \
        EACH_SUM sum[t][v] = (__typeof__(sum[t][v]))ADD_PRODUCT(sum[t][v], w[v], x[t][k]); }
#ifdef GROUP
    for (int64_t g = 0, k = 0; k < depth; g++) {
        ints sum[TOKENS][VECTORS];
        EACH_SUM sum[t][v] = (ints){0} + (BIAS ? b->groups[t][g].start : 0);
        int64_t end = MIN(depth, k + GROUP / PER_WORD);
        _Pragma("GCC unroll 1") do ADD_PRODUCTS(sum, k) while (++k < end);
        const floats *scale = (const floats *)(scales + g * WIDTH);
        EACH_SUM result[t][v] += AS_FLOATS(sum[t][v]) * scale[v] * b->groups[t][g].scale;
        __asm__ volatile("" : : "r"(result) : "memory"); /* The registers are for the sums. */
    }
#else
    for (int64_t k = 0; k < depth; k++) ADD_PRODUCTS(result, k)
#endif
    b->ahead = ahead;
    UNROLLED for (int t = 0; t < tokens; t++) {
        float edge[WIDTH], *into = b->y[t] + column;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (width < WIDTH) ((floats *)edge)[v] = result[t][v];
            else if (add) ((floats *)into)[v] += result[t][v];
            else ((floats *)into)[v] = result[t][v];
        }
        if (width < WIDTH)
            for (int64_t i = 0; i < width; i++) into[i] = add ? into[i] + edge[i] : edge[i];
    }
}

/* y[t][column...] = x[t] . panel, or += if `add`, for the first `width` of the panel's columns. */
static void tiles(batch *b, const word *panel, const float *scales, int64_t depth, int64_t column,
                  int64_t width, int add) {
#define TILE(t) case t: tile(MIN(t, TOKENS), b, panel, scales, depth, column, width, add); break
    switch (b->tokens) { TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); }
}
