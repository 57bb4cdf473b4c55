"""OpenAI's embeddings at the front door, as one inference."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from amdinfer_server.gateway import embeddings
from amdinfer_server.gateway.kserve import replies
from amdinfer_server.gateway.kserve.budget import PARSED_FACTOR, Charge
from amdinfer_server.gateway.kserve.faults import INVALID, NOT_FOUND, Fault
from amdinfer_server.gateway.kserve.messages import Answer, Inference, Tensor
from amdinfer_server.gateway.kserve.replies import Reply
from amdinfer_server.gateway.kserve.triton_http import Response
from shm.tensors import dtypes, strings


def reply(read: Callable[[], Any], run: Callable[[Inference], Answer | Response], charge: Charge) -> Reply:
    """`run` gives Triton's response if that is a refusal."""
    try:
        asked = embeddings.read(read())
        texts = Tensor("text", "BYTES", (len(asked.texts), 1), strings.joined(asked.texts))
        answer = run(Inference(asked.model, "", "", {}, [texts], []))
        if isinstance(answer, Response):
            message = json.loads(answer.body)["error"]
            if answer.status == NOT_FOUND.http or "unknown model" in message:
                raise embeddings.no_such_model(asked.model)
            raise Fault(INVALID._replace(http=answer.status), message)
        outputs = {
            name: np.ndarray(shape, dtypes.from_name(datatype), data)
            for name, datatype, shape, data, _ in answer.outputs
            if datatype != "BYTES"
        }
        per_number = 16 if asked.in_base64 else 3 * PARSED_FACTOR
        charge.add(per_number * sum(array.size for array in outputs.values()), must=True)
        return replies.of_json(embeddings.answer(asked, outputs))
    except Fault as fault:
        return replies.of_json(embeddings.refusal(fault.code.http, str(fault)), fault.code.http)
