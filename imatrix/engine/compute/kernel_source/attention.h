/* Plain attention, in float32. narrow_attention.h has it in 16 bits. */
#if defined(FLOAT32) || defined(INT16)

/* Some heads that share their keys and values, which `widen` reads. Strides are in bytes.
 *
 * Query i sees the keys spans[i]. It is computed if its head's `pending` says so, which is then cleared.
 */
typedef struct {
    const char *q, *k, *v;
    char *y;
    const int64_t (*spans)[2];
    uint8_t *pending;
    widen_row widen;
    int64_t heads, queries, keys, length, width;
    int64_t q_head, q_stride, k_stride, v_stride, y_head, y_stride;
    float scale;
} attention;

/* A whole vector is written, since reading one back from single floats would stall. */
INLINE void hide(float *scores, int64_t first, const int64_t span[2]) {
    ints keys = (ints){LANES_FROM(0)} + (int32_t)first, *some = (ints *)(scores + first);
    ints seen = (keys >= (int32_t)span[0]) & (keys < (int32_t)span[1]);
    *some = (*some & seen) | ((ints)((floats){0} - INFINITY) & ~seen);
}

/* Hides the scores [begin, end) that lie outside `span`, and returns the largest of the rest. */
INLINE float top_in_sight(float *scores, int64_t begin, int64_t end, const int64_t span[2]) {
    for (int64_t i = begin; i < span[0]; i += LANES) hide(scores, i, span);
    for (int64_t i = span[1] / LANES * LANES; i < end; i += LANES) hide(scores, i, span);
    floats tops[VECTORS]; /* Several, so that no comparison waits for the last. */
    UNROLLED for (int v = 0; v < VECTORS; v++) tops[v] = (floats){0} - INFINITY;
    for (int64_t i = begin; i < end; i += WIDTH)
        UNROLLED for (int v = 0; v < VECTORS; v++) tops[v] = larger(((floats *)(scores + i))[v], tops[v]);
    UNROLLED for (int v = 1; v < VECTORS; v++) tops[0] = larger(tops[v], tops[0]);
    return largest(tops[0]);
}
#endif

#ifdef FLOAT32
/* e to the x, for x <= 0, as 2^n e^r with r small. NaN stays NaN. */
INLINE floats exponential(floats x) {
    floats rounded = x * 1.44269504f + ROUNDER;
    floats n = rounded - ROUNDER, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
    floats power = (floats)(((ints)rounded - 0x4b400000 + 127) << 23);
    return (floats)((ints)((1 + r * (1 + r * (0.5f + r * tail))) * power) & ~(x < -87.f));
}

/* Scores [begin, end) become weights, which are 0 outside `span`. Returns their sum. */
static float weigh(float *scores, int64_t begin, int64_t end, const int64_t span[2], float scale) {
    float top = top_in_sight(scores, begin, end, span), sum = 0;
    floats *first = (floats *)(scores + begin), *last = (floats *)(scores + end), sums = {0};
    for (floats *s = first; s < last; s++) sums += *s = exponential((*s - top) * scale);
    for (int i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

EXPORT int64_t attention_bytes(int64_t keys, int64_t length, int64_t width) {
    return 64 + 4 * (ROUND_UP(keys) * (length + ROUND_UP(width) + TOKENS) + LANES * (WIDENED + 16) + ROUND_UP(width));
}

/* softmax(scale q . k) . v */
EXPORT void attend(const attention *a, char *scratch) {
    int64_t keys = a->keys, length = a->length, width = a->width, padded = ROUND_UP(keys);
    float *k_panels = ALIGNED(scratch), *v_panels = k_panels + padded * length;
    float *scores = v_panels + padded * ROUND_UP(width), *widened = scores + padded * TOKENS;
    weight as_weight = {.stride = a->k_stride, .unit = 1, .unit_bytes = 2, .widen = a->widen};
    pack_rows(&as_weight, a->k, keys, length, (word *)widened, (word *)k_panels, k_panels);
    memset(widened, 0, 4 * ROUND_UP(width));
    for (int64_t key = 0; key < keys; key++) {
        a->widen(a->v + key * a->v_stride, widened, width);
        for (int64_t n = 0; n < width; n += WIDTH)
            memcpy(v_panels + n * keys + key * WIDTH, widened + n, 4 * WIDTH);
    }
    for (int64_t head = 0; head < a->heads; head++)
        for (int64_t m = 0; m < a->queries;) {
            batch scoring = {.ahead = a->q}, mixing = scoring;
            const int64_t *spans[TOKENS];
            float sums[TOKENS];
            int64_t low = keys, high = 0;
            int tokens = 0;
            for (; m < a->queries && tokens < TOKENS; m++) {
                if (!a->pending[head * a->queries + m]) continue;
                a->pending[head * a->queries + m] = 0;
                scoring.x[tokens] = (const word *)(a->q + head * a->q_head + m * a->q_stride);
                scoring.y[tokens] = scores + tokens * padded;
                mixing.y[tokens] = (float *)(a->y + head * a->y_head + m * a->y_stride);
                spans[tokens++] = a->spans[m];
                low = MIN(low, a->spans[m][0]), high = MAX(high, a->spans[m][1]);
            }
            if (!tokens) break;
            scoring.tokens = mixing.tokens = tokens;
            int64_t begin = low / WIDTH * WIDTH;
            for (int64_t n = begin; n < high; n += WIDTH)
                tiles(&scoring, (word *)k_panels + n * length, 0, length, n, WIDTH, 0);
            for (int t = 0; t < tokens; t++) {
                sums[t] = weigh(scoring.y[t], begin, ROUND_UP(high), spans[t], a->scale);
                mixing.x[t] = (word *)scoring.y[t] + low;
            }
            for (int64_t n = 0; n < width; n += WIDTH)
                tiles(&mixing, (word *)v_panels + n * keys + low * WIDTH, 0, high - low, n, width - n, 0);
            for (int t = 0; t < tokens; t++)
                for (int64_t n = 0; n < width; n++) mixing.y[t][n] *= 1 / sums[t];
        }
}
#endif
