from imatrix.formats.model import read_model
from scripts.floor import flops_per_token


def test_the_floor_leaves_out_the_head_and_the_last_down_projection(smollm2):
    attention, feed_forward = 576 * (576 + 192 + 192 + 576), 576 * 1536
    expected = 2 * (30 * (attention + 3 * feed_forward) - feed_forward)
    assert flops_per_token(read_model(smollm2)) == expected


def test_the_floor_counts_only_the_experts_that_a_token_uses(moe_model):
    attention, router, two_experts = 256 * (256 + 128 + 128 + 256), 256 * 8, 2 * 256 * 256
    expected = 2 * (2 * (attention + router + 3 * two_experts) - two_experts)
    assert flops_per_token(read_model(moe_model)) == expected
