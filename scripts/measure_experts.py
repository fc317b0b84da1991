"""One core's rate on experts of DeepSeek-V3's shape, which get only 16 rows of a 512-token chunk.

Usage: python -m scripts.measure_experts
"""

from imatrix.engine.compute import tuning

Q8_0 = 8
SAMPLE = tuning.Sample(Q8_0, columns=7168, features=2048, experts=8, rows=16)

if __name__ == "__main__":
    operations = 2 * SAMPLE.columns * SAMPLE.features * SAMPLE.experts * SAMPLE.rows
    for backend, seconds in tuning.timings(SAMPLE).items():
        print(f"{backend}: {operations / seconds / 1e9:.0f} GFLOPS")
