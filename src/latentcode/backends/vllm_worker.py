"""The program that runs in vLLM's own environment. It imports nothing from latentcode.

Standard input has a JSON line of engine arguments, then one JSON list of requests per line. Standard output gets one
JSON line per finished request.
"""

import json
import os
import sys


def serve_requests() -> None:
    """Generate each batch of requests on standard input, until it ends."""
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM and its libraries log to standard output
    import torch
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    arguments = json.loads(sys.stdin.readline())
    if arguments.pop("use_all_gpus"):
        arguments["tensor_parallel_size"] = torch.cuda.device_count()
    engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
    for line in sys.stdin:
        for request in json.loads(line):
            parameters = SamplingParams(**request["sampling"], output_kind=RequestOutputKind.FINAL_ONLY)
            engine.add_request(str(request["index"]), {"prompt_token_ids": request["prompt"]}, parameters)
        while engine.has_unfinished_requests():
            for output in (output for output in engine.step() if output.finished):
                [choice] = output.outputs
                result = int(output.request_id), list(choice.token_ids), choice.finish_reason, choice.stop_reason
                print(json.dumps(result), file=results)


if __name__ == "__main__":  # vLLM's own worker processes import this file
    serve_requests()
