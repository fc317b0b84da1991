/* What a softmax over the vocabulary divides by, in one pass over the logits. */
#ifdef FLOAT32

#define STRETCH 2048 /* Logits that are searched and summed while they are in the first cache. */

/* For each row, the first place of its top x, and the sum of e^(x - top). NaN stays NaN. */
EXPORT
void normalizers(const float *x, int64_t count, int64_t length, double *sums, int64_t *tops) {
    for (int64_t row = 0; row < count; row++, x += length) {
        float top = -3e38f, edge[STRETCH];
        double sum = 0;
        int64_t where = 0;
        for (int64_t first = 0; first < length; first += STRETCH) {
            const floats *v = (const floats *)(x + first);
            if (first + STRETCH > length) {
                for (int64_t i = 0; i < STRETCH; i++)
                    edge[i] = first + i < length ? x[first + i] : -INFINITY;
                v = (const floats *)edge;
            }
            ints higher = {0};
            int any = 0;
            for (int i = 0; i < STRETCH / LANES; i++) higher |= v[i] > top;
            for (int i = 0; i < LANES; i++) any |= higher[i];
            if (any) {
                float before = top;
                for (int64_t i = first; i < MIN(length, first + STRETCH); i++)
                    if (x[i] > top) top = x[i], where = i;
                sum *= exponential((floats){0} + (before - top))[0];
            }
            for (int i = 0; i < STRETCH / LANES; i += 16) {
                floats some = {0}; /* A float has the digits for a few, and a double for all. */
                for (int j = i; j < i + 16; j++) some += exponential(v[j] - top);
                sum += total(some);
            }
        }
        sums[row] = sum, tops[row] = where;
    }
}
#endif
