"""A taste of each soak, so that the commands keep working."""

from soak import kills, mixed


def test_mixed_operations_are_exact_and_leak_nothing():
    assert "on each of 3 ranks were exact" in mixed.run(3, 1, "cpu", seconds=2, seed=1)


def test_survivors_of_random_kills_shrink_and_grow():
    assert kills.run(4, 1, rounds=6, seed=1).startswith("6 rounds recovered")
