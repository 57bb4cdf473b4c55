"""Python models as Triton's users write them, knowing nothing of this project."""

import asyncio
import threading

import numpy as np
import triton_python_backend_utils as pb_utils


def read(message, name):
    inputs = isinstance(message, pb_utils.InferenceRequest)
    find = pb_utils.get_input_tensor_by_name if inputs else pb_utils.get_output_tensor_by_name
    return find(message, name).as_numpy()


def reply(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])


def ask(model, outputs, **arrays):
    tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
    return pb_utils.InferenceRequest(model_name=model, requested_output_names=outputs, inputs=tensors)


class Each:
    def execute(self, requests):
        return [self.answer(request) for request in requests]


class Mirror(Each):
    """Reverses the last axis, so that neither a wrong stride nor a wrong size can pass."""

    def answer(self, request):
        return reply(**{f"{each.name()}_out": each.as_numpy()[..., ::-1] for each in request.inputs()})


class Version(Each):
    def answer(self, request):
        return reply(y=read(request, "x") * 2, numpy=np.array([np.__version__], object))


class SumAndDifference(Each):
    def answer(self, request):
        a, b = read(request, "a"), read(request, "b")
        return reply(sum=a + b, difference=a - b)


class SelfDescribed(SumAndDifference):
    @staticmethod
    def auto_complete_config(config):
        for add, names in ((config.add_input, "a b"), (config.add_output, "sum difference")):
            for name in names.split():
                add({"name": name, "data_type": "TYPE_FP32", "dims": [3]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config


class Caller(Each):
    def answer(self, request):
        model = read(request, "model").item().decode()
        answer = ask(model, ["sum"], a=read(request, "x"), b=read(request, "x")).exec()
        return (
            pb_utils.InferenceResponse(error=answer.error())
            if answer.has_error()
            else reply(y=read(answer, "sum"))
        )


class AsyncCaller:
    async def execute(self, requests):
        return [await self.answer(read(request, "x")) for request in requests]

    async def answer(self, x):
        calls = (ask("sums", ["sum"], a=x, b=x * factor).async_exec() for factor in (1, 2))
        return reply(y=sum(read(answer, "sum") for answer in await asyncio.gather(*calls)))


class Parts:
    """Decoupled: one answer for each element, from a thread that outlives the call."""

    def execute(self, requests):
        for request in requests:
            threading.Thread(
                target=self.send, args=(request.get_response_sender(), read(request, "x"))
            ).start()

    def send(self, sender, x):
        for part in x.reshape(-1, 1):
            sender.send(reply(y=part))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def joined(answers):
    return reply(y=np.concatenate([read(answer, "y") for answer in answers if answer.output_tensors()]))


class Gatherer(Each):
    def answer(self, request):
        return joined(ask("parts", ["y"], x=read(request, "x")).exec(decoupled=True))


class AsyncGatherer(AsyncCaller):
    async def answer(self, x):
        return joined(await ask("parts", ["y"], x=x).async_exec(decoupled=True))


class Counter(Each):
    def initialize(self, args):
        self.family = pb_utils.MetricFamily("elements_total", "Elements seen", pb_utils.MetricFamily.COUNTER)
        self.metric = self.family.Metric({"model": args["model_name"]})

    def answer(self, request):
        self.metric.increment(read(request, "x").size)
        return reply(y=read(request, "x"))


class Parser(Each):
    def answer(self, request):
        return reply(y=np.array([int(word) for word in read(request, "words")], np.uint32))
