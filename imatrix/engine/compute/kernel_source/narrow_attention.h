/* Plain attention in 16 bits, for heads whose sizes are multiples of 32 and at most GROUP.
 *
 * Each query, key and value has a scale of its own, so a query's result depends on no later token
 * and on no other query. A value that outliers would spoil stays in floats, and a query is left
 * pending if there are many such, or if its scores would be too coarse.
 */
#ifdef INT16

#define TOLERANCE 0.005f /* Of the error in a key's weight, and in a typical part of its value. */
#define ROUNDING 0.29f /* The standard deviation of what rounding to an integer changes. */
#define TOP_VALUE 4095 /* GROUP such codes are at most 65,520 long, so no sum of products overflows. */
#define MOST_EXACT(keys) (4 + (keys) / 16)

/* A value that stays in floats. */
typedef struct {
    int64_t key;
    float value[GROUP];
} exact_value;

/* In `values` and in weights, a word has the codes of two keys that are LANES apart. */
typedef struct {
    int64_t count;
    word *keys, *values;
    float *key_scales, *value_scales;
    float *coarsest; /* The largest scale of a key so far, or infinity after too many exact values. */
    exact_value *exact;
    int64_t exact_count;
} context;

INLINE words paired(floats low, floats high) {
    return ((words)(low + ROUNDER) & 0xffff) | (words)(high + ROUNDER) << 16;
}

/* The scale of a value's codes, or infinity if most of them would be too small to be precise. */
INLINE float value_scale(const float *value, int64_t width) {
    const ints *first = (const ints *)value, *last = (const ints *)(value + width);
    ints tops = {0}, precise = {0};
    for (const ints *v = first; v < last; v++) tops = larger_ints(*v & INT32_MAX, tops);
    float scale = largest((floats)tops) * (1.f / TOP_VALUE) + 1e-30f;
    floats sum = {0}; /* It keeps the NaN that `largest` drops. */
    for (const ints *v = first; v < last; v++) {
        precise -= (floats)(*v & INT32_MAX) >= scale * (ROUNDING / TOLERANCE);
        sum += (floats)*v * 0;
    }
    return 2 * total(AS_FLOATS(precise) + sum) >= width ? scale : INFINITY;
}

/* Fills `value`, and returns what turns it into codes. Keys come in order. */
INLINE float take_value(const attention *a, context *c, int64_t key, float *value) {
    c->value_scales[key] = 0;
    if (key >= a->keys) return 0;
    a->widen(a->v + key * a->v_stride, value, a->width);
    float coarsest = isnan(c->key_scales[key]) ? INFINITY : c->key_scales[key];
    c->coarsest[key] = key ? MAX(coarsest, c->coarsest[key - 1]) : coarsest;
    /* Most weight often rests on the first token, so its rounding would not average out. */
    float scale = key ? value_scale(value, a->width) : INFINITY;
    if (scale < INFINITY) {
        c->value_scales[key] = scale;
        return 1 / scale;
    }
    if (c->exact_count < MOST_EXACT(key)) {
        c->exact[c->exact_count].key = key;
        memcpy(c->exact[c->exact_count++].value, value, 4 * a->width);
    } else {
        c->coarsest[key] = INFINITY;
    }
    return 0;
}

static void prepare(const attention *a, context *c) {
    word staged[LANES * (WIDENED + 16)];
    weight as_weight = {.stride = a->k_stride, .unit = 1, .unit_bytes = 2, .widen = a->widen};
    pack_rows(&as_weight, a->k, a->keys, a->length, staged, c->keys, c->key_scales);
    float values[2 * LANES][GROUP] = {{0}}, inverses[2 * LANES];
    for (int64_t first = 0; first < c->count; first += 2 * LANES) {
        for (int i = 0; i < 2 * LANES; i++) inverses[i] = take_value(a, c, first + i, values[i]);
        for (int64_t n = 0; n < ROUND_UP(a->width); n += LANES) {
            word *into = c->values + (n / WIDTH * c->count + first) / 2 * WIDTH + n % WIDTH;
            for (int i = 0, j = LANES; i < LANES; i++, j++)
                *(words *)(into + i * WIDTH) =
                    paired(*(floats *)(values[i] + n) * inverses[i], *(floats *)(values[j] + n) * inverses[j]);
        }
    }
}

/* 2 to the x, within 4e-6, for x <= 0. What is too small to count is 0, lest its square be subnormal. */
INLINE floats power_of_two(floats x) {
    floats rounded = x + ROUNDER, r = x - (rounded - ROUNDER);
    floats near = 1 + r * (0.69312420f + r * (0.24022099f + r * (0.05590642f + r * 0.00967077f)));
    return (floats)(((words)near + ((words)rounded << 23)) & (words)(x > -32.f));
}

/* Scores become weights, each times its value's scale, as codes. Returns the weights' sum.
 *
 * `y` gets the part of the exact values.
 */
static float weigh(const context *c, float *scores, int64_t begin, int64_t end, const int64_t span[2],
                   float scale, word *codes, float *scales, float *y, int64_t width) {
    float top = top_in_sight(scores, begin, end, span);
    for (int64_t n = 0; n < ROUND_UP(width); n += LANES) *(floats *)(y + n) = (floats){0};
    for (const exact_value *e = c->exact; e < c->exact + c->exact_count && e->key < span[1]; e++) {
        if (e->key < span[0]) continue;
        floats weight = power_of_two((floats){0} + (scores[e->key] - top) * scale);
        for (int64_t n = 0; n < width; n += LANES) *(floats *)(y + n) += weight * *(const floats *)(e->value + n);
    }
    floats sums = {0};
    for (int64_t first = begin; first < end; first += GROUP) {
        floats *s = (floats *)(scores + first), squares = {0};
        const floats *sizes = (const floats *)(c->value_scales + first);
        int64_t count = MIN(GROUP, end - first) / LANES;
        for (int64_t i = 0; i < count; i++) {
            floats weight = power_of_two((s[i] - top) * scale);
            sums += weight;
            s[i] = weight * sizes[i];
            squares += s[i] * s[i];
        }
        scales[first / GROUP] = sqrtf(total(squares) + 1e-36f) / 32750;
    }
    for (int64_t first = begin; first < end; first += GROUP) {
        float inverse = 1 / scales[first / GROUP];
        for (int64_t i = first; i < MIN(first + GROUP, end); i += 2 * LANES) {
            const floats *s = (const floats *)(scores + i);
            *(words *)(codes + i / 2) = paired(s[0] * inverse, s[1] * inverse);
        }
    }
    return total(sums);
}

#define EVERY_SUM UNROLLED for (int t = 0; t < TOKENS; t++) UNROLLED for (int v = 0; v < VECTORS; v++)

/* The products of TOKENS rows of codes, which are `stride` words apart, with a panel. */
INLINE void add_up(ints sum[TOKENS][VECTORS], const word *x, int64_t stride, const word *panel, int64_t depth) {
    EVERY_SUM sum[t][v] = (ints){0};
    const words *w = (const words *)panel, *last = w + depth * VECTORS;
    _Pragma("GCC unroll 1") do {
        EVERY_SUM sum[t][v] = (ints)ADD_PRODUCT(sum[t][v], w[v], x[t * stride]);
        x++;
    } while ((w += VECTORS) < last);
}

/* Scores still lack their query's scale. */
static __attribute__((noinline)) void score(const context *c, const word *queries, int64_t depth,
                                            int64_t begin, int64_t end, float *scores, int64_t stride) {
    for (int64_t n = begin; n < end; n += WIDTH) {
        ints sum[TOKENS][VECTORS];
        add_up(sum, queries, GROUP / 2, c->keys + n * depth, depth);
        const floats *sizes = (const floats *)(c->key_scales + n);
        EVERY_SUM ((floats *)(scores + t * stride + n))[v] = AS_FLOATS(sum[t][v]) * sizes[v];
    }
}

/* Adds a group of keys' values, by their weights, to rows of GROUP floats. */
static __attribute__((noinline)) void mix(const context *c, const word *weights, const float *scales,
                                          int64_t stride, int64_t first, int64_t count, int64_t width, float *y) {
    for (int64_t n = 0; n < width; n += WIDTH) {
        ints sum[TOKENS][VECTORS];
        add_up(sum, weights + first / 2, stride, c->values + (n * c->count + first * WIDTH) / 2, count / 2);
        EVERY_SUM ((floats *)(y + t * GROUP + n))[v] += AS_FLOATS(sum[t][v]) * scales[t * stride + first / GROUP];
    }
}

/* Between the rows of scores, of weights and of their scales, such that they fall into different sets. */
INLINE int64_t row_stride(int64_t keys) { return ROUND_UP(keys) + 80; }

EXPORT int64_t attention_bytes(int64_t keys, int64_t length, int64_t width) {
    int64_t words_per_key = (length + ROUND_UP(width)) / 2 + 3 + 3 * TOKENS;
    return 64 + 4 * row_stride(keys) * words_per_key + MOST_EXACT(keys) * sizeof(exact_value);
}

EXPORT void attend(const attention *a, char *scratch) {
    if (a->length % 32 || a->width % 32 || MAX(a->length, a->width) > GROUP) return;
    int64_t stride = row_stride(a->keys), depth = a->length / 2;
    context c = {.count = ROUND_UP(a->keys), .keys = ALIGNED(scratch)};
    c.values = c.keys + stride * depth;
    c.key_scales = (float *)(c.values + stride * ROUND_UP(a->width) / 2);
    c.value_scales = c.key_scales + stride;
    c.coarsest = c.value_scales + stride;
    float *scores = c.coarsest + stride, *scales = scores + TOKENS * stride;
    word *weights = (word *)(scales + TOKENS * stride), queries[TOKENS][GROUP / 2] = {{0}};
    c.exact = (exact_value *)(weights + TOKENS * stride);
    /* A tile's spare rows are computed too, and stray subnormal numbers would be slow. */
    float y[TOKENS * GROUP] __attribute__((aligned(64))) = {0};
    memset(scales, 0, 4 * TOKENS * stride);
    prepare(a, &c);
    for (int64_t head = 0; head < a->heads; head++)
        for (int64_t m = 0; m < a->queries;) {
            int64_t taken[TOKENS], low = a->keys, high = 0;
            float sizes[TOKENS], sums[TOKENS];
            int tokens = 0;
            for (; m < a->queries && tokens < TOKENS; m++) {
                group query;
                narrow_row((const float *)(a->q + head * a->q_head + m * a->q_stride), a->length,
                           (code *)queries[tokens], &query);
                sizes[tokens] = query.scale * a->scale;
                /* Each one's rounding meets the other's codes, which are 32,760 long. */
                float error = 1.42f * ROUNDING * 32760 * sizes[tokens] * c.coarsest[a->spans[m][1] - 1];
                if (!(error <= TOLERANCE)) continue;
                a->pending[head * a->queries + m] = 0;
                taken[tokens++] = m;
                low = MIN(low, a->spans[m][0]), high = MAX(high, a->spans[m][1]);
            }
            if (!tokens) break;
            int64_t begin = low / GROUP * GROUP, end = ROUND_UP(high);
            score(&c, queries[0], depth, low / WIDTH * WIDTH, high, scores, stride);
            for (int t = 0; t < tokens; t++)
                sums[t] = weigh(&c, scores + t * stride, begin, end, a->spans[taken[t]], 1.44269504f * sizes[t],
                                weights + t * stride, scales + t * stride, y + t * GROUP, a->width);
            for (int64_t first = begin; first < end; first += GROUP)
                mix(&c, weights, scales, stride, first, MIN(GROUP, end - first), a->width, y);
            for (int t = 0; t < tokens; t++) {
                float *into = (float *)(a->y + head * a->y_head + taken[t] * a->y_stride);
                for (int64_t n = 0; n < a->width; n += LANES)
                    *(floats *)(into + n) = *(floats *)(y + t * GROUP + n) * (1 / sums[t]);
            }
        }
}
#endif
