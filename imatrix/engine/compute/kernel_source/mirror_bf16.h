/* Rows times a BF16 weight, rounded as the engine rounds it on a CPU with AVX2 and no AVX-512.
 *
 * The engine keeps eight sums, of every eighth column, and widens each number whenever it reads it.
 * Here both factors are widened once, and sorted so that the columns of a sum lie together.
 */
#if LANES == 8

static void sort_tokens(const product *job, int64_t first, int64_t last) {
    const int64_t length = job->length, steps = DIVIDE_UP(length, 8);
    if (last == job->tokens) last = DIVIDE_UP(last, MOST_TOKENS) * MOST_TOKENS; /* Zeros fill the last tile. */
    for (int64_t t = first; t < last; t++) {
        word *into = (word *)job->inputs + t / MOST_TOKENS * 8 * steps * MOST_TOKENS + t % MOST_TOKENS;
        const int64_t known = t < job->tokens ? length : 0;
        for (int i = 0; i < 8; i++)
            for (int64_t k = i; k < 8 * steps; k += 8, into += MOST_TOKENS)
                *into = k < known ? as_bf16(((const word *)job->x)[t * length + k]) : 0;
    }
}

/* The last row again fills the last panel. */
static void sort_features(const product *job, int64_t first, int64_t last, words *w) {
    const int64_t length = job->length, steps = DIVIDE_UP(length, 8);
    for (int p = 0; p < PANELS; p++)
        for (int64_t s = 0; s < steps; s++) {
            words square[8];
            UNROLLED for (int r = 0; r < 8; r++) {
                const uint8_t *from = job->weight + 2 * (MIN(first + p * 8 + r, last - 1) * length + 8 * s);
                __m128i some = {0};
                if (8 * s + 8 <= length) some = _mm_loadu_si128((const __m128i *)from);
                else memcpy(&some, from, 2 * (length % 8));
                square[r] = (words)_mm256_cvtepu16_epi32(some) << 16;
            }
            transpose(square);
            UNROLLED for (int i = 0; i < 8; i++) w[(i * steps + s) * PANELS + p] = square[i];
        }
}

/* Inlined or unrolled, it would run out of registers. */
__attribute__((noinline)) static void eight_sums(const floats *w, const float *x, int64_t steps, floats y[MOST_TOKENS][PANELS]) {
    floats sums[MOST_TOKENS][PANELS][8];
    for (int i = 0; i < 8; i++) {
        floats sum[MOST_TOKENS][PANELS];
        EACH_OF(MOST_TOKENS) sum[t][p] = (floats){0};
        _Pragma("GCC unroll 1") for (int64_t s = 0; s < steps; s++, w += PANELS, x += MOST_TOKENS)
            EACH_OF(MOST_TOKENS) sum[t][p] = FMA(w[p], FLOATS(x[t]), sum[t][p]);
        EACH_OF(MOST_TOKENS) sums[t][p][i] = sum[t][p];
    }
    EACH_OF(MOST_TOKENS) y[t][p] = of_eight(sums[t][p]);
}

EXPORT void BF16_IN_LANES(const product *job, int64_t first, int64_t last, words *panels) {
    if (!panels) return sort_tokens(job, first, last);
    const int64_t steps = DIVIDE_UP(job->length, 8);
    for (int64_t n = first; n < last; n += HEIGHT) {
        sort_features(job, n, last, panels);
        for (int64_t m = 0; m < job->tokens; m += MOST_TOKENS) {
            floats y[MOST_TOKENS][PANELS];
            EACH_OF(MOST_TOKENS) __builtin_prefetch(job->y + (m + t) * job->features + n + p * LANES, 1);
            eight_sums((const floats *)panels, (const float *)job->inputs + m * 8 * steps, steps, y);
            store_tile(job, m, MOST_TOKENS, n, last, y);
        }
    }
}

#endif
