/* Plain attention, in float32. */
#ifdef FLOAT32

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
    return 64 + 4 * (ROUND_UP(keys) * (length + ROUND_UP(width) + TOKENS) + LANES * (length + 16) + ROUND_UP(width));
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
    weight as_weight = {.stride = k_stride, .widen = widen};
    pack_rows(&as_weight, k, keys, length, 0, (word *)widened, (word *)k_panels, 0);
    memset(widened, 0, 4 * ROUND_UP(width));
    for (int64_t key = 0; key < keys; key++) {
        widen(v + key * v_stride, widened, width);
        for (int64_t n = 0; n < width; n += WIDTH)
            memcpy(v_panels + n * keys + key * WIDTH, widened + n, 4 * WIDTH);
    }
    for (int64_t head = 0; head < heads; head++)
        for (int64_t m = 0; m < queries; m += TOKENS) {
            int tokens = MIN(TOKENS, queries - m);
            batch scoring = {tokens, .ahead = q}, mixing = scoring;
            float sums[TOKENS];
            int64_t low = keys, high = 0;
            for (int t = 0; t < tokens; t++) {
                scoring.x[t] = (const word *)(q + head * q_head + (m + t) * q_stride);
                scoring.y[t] = scores + t * padded;
                mixing.y[t] = (float *)(y + head * y_head + (m + t) * y_stride);
                low = MIN(low, spans[m + t][0]), high = MAX(high, spans[m + t][1]);
            }
            int64_t begin = low / WIDTH * WIDTH;
            for (int64_t n = begin; n < high; n += WIDTH)
                tiles(&scoring, (word *)k_panels + n * length, 0, length, n, WIDTH, 0);
            for (int t = 0; t < tokens; t++) {
                sums[t] = weigh(scoring.y[t], begin, ROUND_UP(high), spans[m + t], scale);
                mixing.x[t] = (word *)scoring.y[t] + low;
            }
            for (int64_t n = 0; n < width; n += WIDTH)
                tiles(&mixing, (word *)v_panels + n * keys + low * WIDTH, 0, high - low, n, width - n, 0);
            for (int t = 0; t < tokens; t++)
                for (int64_t n = 0; n < width; n++) mixing.y[t][n] *= 1 / sums[t];
        }
}
#endif
