/* Rounds the weights of a block to their grid one by one, and passes each one's error on. */
#ifdef FLOAT32
#define LARGEST_BLOCK 256

/* For `count` rows of `size` values, where size is a multiple of 16.
 *
 * A value can become low + (high - low) * levels[i], and `levels` ascend. The columns go in `order`,
 * and so do those of `gains`, which is strictly upper. `chosen` gets each value's i.
 */
EXPORT
void round_in_turn(int64_t count, int64_t size, const int64_t *order, const float *gains,
                   const float *levels, int64_t level_count, const float *values, const float *lows,
                   const float *highs, uint8_t *chosen) {
    float between[256];
    for (int64_t i = 1; i < level_count; i++) between[i] = (levels[i - 1] + levels[i]) / 2;
    /* Four rows together, since each step has to wait for the last of its own row. */
    for (int64_t first = 0; first < count; first += 4) {
        float wanted[4][LARGEST_BLOCK] __attribute__((aligned(64))), errors[4];
        int64_t starts[4];
        for (int r = 0; r < 4; r++) {
            starts[r] = MIN(first + r, count - 1) * size;
            for (int64_t j = 0; j < size; j++) wanted[r][j] = values[starts[r] + order[j]];
        }
        for (int64_t j = 0; j < size; j++) {
            UNROLLED for (int r = 0; r < 4; r++) {
                int64_t at = starts[r] + order[j], i = 0;
                float span = highs[at] - lows[at], place = (wanted[r][j] - lows[at]) / span;
                for (int64_t step = level_count / 2; step; step /= 2) i += (place > between[i + step]) * step;
                errors[r] = values[at] - (lows[at] + span * levels[i]);
                chosen[at] = i;
            }
            for (int64_t k = (j + 1) / LANES * LANES; k < size; k += LANES)
                UNROLLED for (int r = 0; r < 4; r++)
                    *(floats *)(wanted[r] + k) += errors[r] * *(const floats *)(gains + j * size + k);
        }
    }
}
#endif
