from functools import partial

from moesplit.net.connection_limiter import ConnectionLimiter


def test_a_sweep_evicts_those_past_their_timeout_and_the_slowest_of_too_many():
    limiter, evicted = ConnectionLimiter(10, max_slow=2), []
    peers = {"fresh": (0, 1000), "late": (100, 50), "patient": (200, None), "slowest": (300, None)}
    for name, (idle_s, timeout_s) in peers.items():
        limiter.acquire(partial(evicted.append, name), timeout_s).used_at -= idle_s
    served_natively = limiter.acquire(partial(evicted.append, "native"), 50)
    served_natively.used_at -= 400
    served_natively.idle_s = lambda: 0

    limiter.sweep()

    assert evicted == ["late", "slowest"]
    assert (len(limiter), limiter.evictions) == (3, 2)
