/* Rows times a quantized weight, with every float rounded as the engine's x86 code rounds it.
 *
 * Integer sums are exact in any order, so only the few operations on floats have to be the engine's.
 * Each lane takes a row of the weight. Inputs are stored plus 128, since one factor must be unsigned.
 */

#define FMA(a, b, c) ((floats)X86(fmadd_ps)(a, b, c))
#define FLOATS(x) ((floats)X86(set1_ps)(x))
#define PAIRS_OF(a, b) ((ints)X86(madd_epi16)(RAW(a), RAW(b)))
#ifdef VNNI
#define TILE_TOKENS 6
#define RUN(f) (f).group
#define SUMMED(sum, x, w) ((ints)VNNI(dpbusd)(RAW(sum), RAW(x), RAW(w)))
#define SCALED(sum, scale) ((sum) * (scale))
#define WIDENED(sum) (sum)
#else /* Sums have 16 bits here, so a run has only as many columns as cannot overflow them. */
#define TILE_TOKENS 3
#define RUN(f) MIN((f).group, (f).largest <= 8 ? 32 : (f).largest <= 16 ? 16 : 8)
#define SUMMED(sum, x, w) ((ints)X86(add_epi16)(RAW(sum), X86(maddubs_epi16)(RAW(x), RAW(w))))
#define SCALED(sum, scale) PAIRS_OF(sum, scale)
#define WIDENED(sum) PAIRS_OF(sum, EVERY(0x10001))
#endif
#define PANELS 2
#define HEIGHT (PANELS * LANES)
#define WORDS (int)(sizeof(unpacked) / 4)
#define MOST_TOKENS 6 /* In a tile of any type. Each TILE_TOKENS divides it. */
#define EACH_OF(tokens) UNROLLED for (int t = 0; t < tokens; t++) UNROLLED for (int p = 0; p < PANELS; p++)
#define EACH EACH_OF(TILE_TOKENS)

/* How the engine turns the integer sums of a span of columns into a result. */
enum {
    TILED,    /* The weight's units are applied first, and then the input's. */
    REPACKED, /* Both at once. The mins are summed apart. */
    IN_LANES, /* As REPACKED, in eight sums that each take four columns of a block. */
};

/* One token's slice. Those of a tile's tokens lie side by side. */
typedef struct {
    word codes[SLICE / 4];
    float d[8];
    union { int16_t sums[16]; word pairs[8]; }; /* Of each group's codes. */
} input;

/* LANES rows' slices, transposed. `starts` undo the inputs' 128, for each span. */
typedef struct {
    union {
        words all[WORDS];
        struct { ints codes[SLICE / 4], scales[16], mins[8]; floats d[8]; };
    };
    ints starts[SLICE / 4];
} panel;

/* Scratch has room for a float a column, which is more than any quantized type needs. */
_Static_assert(sizeof(input) <= SLICE * sizeof(float) && sizeof(panel) <= SLICE * sizeof(floats), "");

EXPORT int64_t input_bytes(int64_t tokens, int64_t length) {
    return DIVIDE_UP(tokens, MOST_TOKENS) * MOST_TOKENS * DIVIDE_UP(length, SLICE) * SLICE * sizeof(float);
}

EXPORT int64_t panel_bytes(int64_t length) { return PANELS * DIVIDE_UP(length, SLICE) * SLICE * sizeof(floats); }

/* To Q8_K or Q8_0, whichever has the weight's size of block. */
INLINE void round_slice(const format f, const float *restrict x, int columns, input *restrict into) {
    for (int k = 0; k < columns; k += f.block) {
        floats tops = {0};
        for (int i = k; i < k + f.block; i += LANES)
            tops = X86(max_ps)((floats)(*(const words *)(x + i) & INT32_MAX), tops);
        UNROLLED for (int round = 1; round < LANES; round *= 2)
            tops = X86(max_ps)(SHUFFLE(tops, tops, ZIP(0)), SHUFFLE(tops, tops, ZIP(LANES / 2)));
        float top = tops[0], factor = top ? 127 / top : 0;
        into->d[k / 32] = f.block == 32 ? _cvtsh_ss(_cvtss_sh(top / 127, 0)) : top ? 1 / factor : 0;
        for (int i = k; i < k + f.block; i += 32) {
            __m256i some[4];
            UNROLLED for (int j = 0; j < 4; j++) some[j] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8 * j) * factor);
            __m256i codes = _mm256_packs_epi16(_mm256_packs_epi32(some[0], some[1]), _mm256_packs_epi32(some[2], some[3]));
            codes = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)) ^ _mm256_set1_epi8(-128);
            _mm256_storeu_si256((__m256i *)(into->codes + i / 4), codes);
            if (!f.has_mins) continue;
            __m256i eights = _mm256_sad_epu8(codes, _mm256_setzero_si256());
            int first = eights[0] + eights[1] - 16 * 128, second = eights[2] + eights[3] - 16 * 128;
            if (f.group == 32) into->sums[i / 32] = first + second;
            else into->sums[i / 16] = first, into->sums[i / 16 + 1] = second;
        }
    }
}

/* The sum of a run's products, times its scale. */
INLINE ints scaled(const format f, ints sum, const panel *w, int k) {
    if (f.block == 32) return WIDENED(sum);
    return SCALED(sum, w->scales[k / f.group]);
}

INLINE void lay_down(const format f, int span, const unpacked rows[LANES], int columns, panel *w) {
    for (int k = 0; k < WORDS; k += LANES) {
        words square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(const words *)((const word *)(rows + r) + k);
        transpose(square);
        UNROLLED for (int r = 0; r < LANES; r++) w->all[k + r] = square[r];
    }
#ifndef VNNI
    for (int g = 0; g < 16; g++) w->scales[g] = (ints)((words)w->scales[g] << 16) | (w->scales[g] & 0xffff);
#endif
    const int run = MIN(span, RUN(f));
    for (int first = 0; first < columns; first += span) {
        ints start = {0};
        for (int k = first; k < first + span; k += run) {
            ints sum = {0};
            UNROLLED for (int i = 0; i < run / 4; i++) sum = SUMMED(sum, EVERY(0x80808080), w->codes[k / 4 + i]);
            start -= scaled(f, sum, w, k);
        }
        w->starts[first / span] = start;
    }
}

INLINE void by_spans(const format f, const int order, const int span, const panel *w, const input *x,
                     int64_t length, floats y[TILE_TOKENS][PANELS]) {
    floats less[TILE_TOKENS][PANELS];
    EACH y[t][p] = less[t][p] = (floats){0};
    for (; length > 0; length -= SLICE, w += PANELS, x += TILE_TOKENS) {
        for (uint64_t first = 0; first < MIN(length, SLICE); first += span) {
            ints total[TILE_TOKENS][PANELS];
            EACH total[t][p] = w[p].starts[first / span];
            _Pragma("GCC unroll 1") for (uint64_t k = first; k < first + span; k += RUN(f)) {
                ints sum[TILE_TOKENS][PANELS];
                EACH sum[t][p] = (ints){0};
                UNROLLED for (int i = 0; i < RUN(f) / 4; i++) EACH {
                    sum[t][p] = SUMMED(sum[t][p], EVERY(x[t].codes[k / 4 + i]), w[p].codes[k / 4 + i]);
                    __asm__("" : "+v"(sum[t][p])); /* Or GCC reorders them, and runs out of registers. */
                }
                EACH total[t][p] += scaled(f, sum[t][p], w + p, k);
            }
            const uint64_t n = f.block == 32 ? first / 32 : 0;
            EACH {
                floats sum = AS_FLOATS(total[t][p]), d = FLOATS(x[t].d[n]);
                ints mins = {0};
                UNROLLED for (int i = 0; i < f.has_mins * span / f.group / 2; i++) {
                    uint64_t pair = first / f.group / 2 + i;
                    mins += PAIRS_OF(w[p].mins[pair], EVERY(x[t].pairs[pair]));
                }
                if (order == TILED) {
                    sum *= w[p].d[0];
                    y[t][p] = FMA(f.has_mins ? FMA(-w[p].d[1], AS_FLOATS(mins), sum) : sum, d, y[t][p]);
                } else {
                    y[t][p] = FMA(sum, w[p].d[n] * d, y[t][p]);
                    if (f.has_mins) less[t][p] = FMA(AS_FLOATS(mins), w[p].d[1] * d, less[t][p]);
                }
            }
            if (f.block > 32) __asm__ volatile("" : : "r"(y), "r"(less) : "memory"); /* The registers are for the sums. */
        }
    }
    if (order == REPACKED && f.has_mins) EACH y[t][p] -= less[t][p];
}

INLINE floats of_eight(const floats s[8]) { return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])); }

#define FEW (LANES == 16 ? 3 : 1) /* Tokens whose eight sums fit the registers. */

INLINE void in_lanes(const panel *w, const input *x, int64_t length, floats y[][PANELS], int p) {
    floats sums[FEW][8];
    UNROLLED for (int t = 0; t < FEW; t++) UNROLLED for (int i = 0; i < 8; i++) sums[t][i] = (floats){0};
    for (; length > 0; length -= SLICE, w += PANELS, x += TILE_TOKENS) {
        _Pragma("GCC unroll 1") for (uint64_t n = 0; n < MIN(length, SLICE) / 32; n++) {
            floats d[FEW];
            UNROLLED for (int t = 0; t < FEW; t++) d[t] = w->d[n] * x[t].d[n];
            UNROLLED for (int i = 0; i < 8; i++) UNROLLED for (int t = 0; t < FEW; t++) {
                words codes = EVERY(x[t].codes[8 * n + i]);
#ifdef VNNI
                ints sum = SUMMED(w->starts[8 * n + i], codes, w->codes[8 * n + i]);
#else
                ints sum = w->starts[8 * n + i] + WIDENED(SUMMED((ints){0}, codes, w->codes[8 * n + i]));
#endif
                sums[t][i] = FMA(d[t], AS_FLOATS(sum), sums[t][i]);
                __asm__("" : "+v"(sums[t][i]));
            }
        }
    }
    UNROLLED for (int t = 0; t < FEW; t++) y[t][p] = of_eight(sums[t]);
}

/* A weight of `features` rows, `tokens` rows `x` that are rounded into `inputs`, and the result. */
typedef struct {
    const uint8_t *weight;
    const float *x;
    input *inputs;
    float *y;
    int64_t features, length, tokens;
} product;

INLINE void round_tokens(const format f, const product *job, int64_t first, int64_t last) {
    int64_t slices = DIVIDE_UP(job->length, SLICE);
    for (int64_t t = first; t < last; t++)
        for (int64_t s = 0; s < slices; s++)
            round_slice(f, job->x + t * job->length + s * SLICE, MIN(SLICE, job->length - s * SLICE),
                        job->inputs + (t / TILE_TOKENS * slices + s) * TILE_TOKENS + t % TILE_TOKENS);
}

/* Of the tokens from `m` and the features from `n`, those that exist. */
INLINE void store_tile(const product *job, int64_t m, int tokens, int64_t n, int64_t last, floats y[][PANELS]) {
    float *into = job->y + m * job->features + n;
    for (int t = 0; t < MIN(tokens, job->tokens - m); t++)
        if (n + HEIGHT <= last) memcpy(into + t * job->features, y[t], sizeof y[t]);
        else for (int i = 0; i < last - n; i++) into[t * job->features + i] = y[t][i / LANES][i % LANES];
}

INLINE void multiply_features(const format f, void unpack(const uint8_t *, unpacked *, int), const int order,
                              const int span, const product *job, int64_t first, int64_t last, panel *w) {
    const int64_t length = job->length, slices = DIVIDE_UP(length, SLICE), stride = length / f.block * f.bytes;
    unpacked rows[LANES] __attribute__((aligned(64))) = {0};
    for (int64_t n = first; n < last; n += HEIGHT) {
        for (int64_t i = 0; i < slices * PANELS; i++) {
            int64_t k = i / PANELS * SLICE, columns = MIN(SLICE, length - k);
            for (int r = 0; r < LANES; r++) { /* The last row again fills the last panel. */
                const uint8_t *row = job->weight + MIN(n + i % PANELS * LANES + r, last - 1) * stride;
                unpack(row + k / f.block * f.bytes, rows + r, columns / f.block);
            }
            lay_down(f, span, rows, columns, w + i);
        }
        const uint8_t *ahead = job->weight + (n + HEIGHT) * stride;
        int64_t lines = DIVIDE_UP(HEIGHT * stride, 64 * DIVIDE_UP(job->tokens, TILE_TOKENS));
        for (int64_t m = 0; m < job->tokens; m += TILE_TOKENS) {
            const input *x = job->inputs + m * slices;
            float *into = job->y + m * job->features + n;
            floats y[TILE_TOKENS][PANELS];
            for (int64_t i = 0; i < lines; i++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            EACH __builtin_prefetch(into + t * job->features + p * LANES, 1);
            if (order != IN_LANES) by_spans(f, order, span, w, x, length, y);
            else for (int p = 0; p < PANELS; p++)
                for (int t = 0; t < TILE_TOKENS; t += FEW) in_lanes(w + p, x + t, length, y + t, p);
            store_tile(job, m, TILE_TOKENS, n, last, y);
        }
    }
}

/* Without `panels` it rounds the tokens [first, last), and with them it makes those features. */
#define WAY(type, order, span) \
    EXPORT void type##_##order(const product *job, int64_t first, int64_t last, panel *panels) { \
        if (!panels) round_tokens(type, job, first, last); \
        else multiply_features(type, unpack_##type, order, span, job, first, last, panels); \
    }

WAY(Q2_K, TILED, 256) WAY(Q2_K, REPACKED, 128) WAY(Q3_K, TILED, 256)
WAY(Q4_K, TILED, 256) WAY(Q4_K, REPACKED, 64) WAY(Q5_K, TILED, 256) WAY(Q6_K, TILED, 256)
WAY(Q4_0, REPACKED, 32) WAY(Q4_0, IN_LANES, 4) WAY(Q5_0, IN_LANES, 4)
#ifdef VNNI /* Even one pair of these types' products can overflow 16 bits. */
WAY(IQ4_XS, TILED, 256) WAY(IQ4_NL, REPACKED, 32) WAY(IQ4_NL, IN_LANES, 4) WAY(Q8_0, IN_LANES, 4)
#endif
