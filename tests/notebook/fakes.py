"""Heartbeats of clusters that are not at hand."""

GIB = 2**30


def metrics(count, seconds=0.0, *, per_gpu=1, per_host=8, jobs=None, **own):
    """Each worker has done 40 TFLOP and received 10 GB in every second."""
    return {
        f"tcp://node:{9000 + i}": {
            "worker": str(i),
            "silent": 0.1,
            "time": seconds,
            "host": f"node-{i // per_host}",
            "backend": "cuda",
            "device": "NVIDIA H200",
            "device_id": f"0000:{i % per_host // per_gpu:02}:00.0",
            "utilisation": 0.97,
            "used": 60 * GIB,
            "limit": 100 * GIB,
            "spilled": 0,
            "flops": 40e12 * seconds,
            "busy": False,
            "received": 10e9 * seconds,
            "jobs": jobs or {},
            **own,
        }
        for i in range(count)
    }
