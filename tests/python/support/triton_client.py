"""Triton's own gRPC client, for tests."""

import queue

import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from helpers import PATIENT


def inputs(**arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def connect(site, *stages, **keys):
    site.serve(*stages, **keys)
    return triton.InferenceServerClient(site.address)


def open_stream(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    return lambda: answers.get(timeout=PATIENT)
