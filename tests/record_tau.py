"""Record τ as the decoding loops of EAGLE and DeepSpec count it, and the rows that DeepSpec samples.

Give it an environment with torch and transformers, and clones at the commits that configs/ names.

    python tests/record_tau.py EAGLE DEEPSPEC      # rewrites tests/reference/tau.json

The target and the draft are tables of random logits, with a row for each last token. Decoding is greedy.
"""

import ast
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

EAGLE, DEEPSPEC = map(Path, sys.argv[1:])
SIZE, END, LIMIT, GAMMA, DEPTH, TOP_K, NODES = 24, 0, 12, 3, 4, 3, 9
random = np.random.default_rng(0)
following = (
    np.array([*range(-1, 15), *range(17, SIZE), 16]) % SIZE
)  # below 16 a text ends, and above it never
following[8] = END  # which the draft foresees here, and not after 1
target = (random.normal(size=(SIZE, SIZE)) + 6 * np.eye(SIZE)[following]).round(3)
draft = (target + 2.6 * random.normal(size=(SIZE, SIZE))).round(3)
draft[8, END] += 9
TARGET, DRAFT = torch.tensor(target), torch.tensor(draft)
PROMPTS = [[1, last] for last in range(2, SIZE)]


def method(path, name, scope):
    """Without its class, whose module needs an older transformers."""
    (node,) = (x for x in ast.walk(ast.parse(path.read_text())) if getattr(x, "name", None) == name)
    exec(compile(ast.Module([node], []), path, "exec"), scope)
    return scope[name]


def eagle():
    scope = runpy.run_path(EAGLE / "eagle/model/utils.py")
    scope["initialize_past_key_values"] = lambda *_, **__: (None, [torch.zeros(64, 1)], torch.zeros(1))

    class Head:
        total_tokens, depth, top_k = NODES, DEPTH - 1, TOP_K
        config = SimpleNamespace(vocab_size=SIZE, draft_vocab_size=SIZE)
        embed_tokens, position_ids = SimpleNamespace(weight=DRAFT), torch.zeros(TOP_K)
        tree_mask_init = torch.eye(TOP_K)[None, None]
        lm_head = norm = torch.nn.Identity()
        logsoftmax = torch.nn.LogSoftmax(-1)
        reset = reset_kv = mock.Mock()
        topK_genrate = method(EAGLE / "eagle/model/cnets.py", "topK_genrate", scope)

        def __call__(self, hidden, input_ids, **options):
            return DRAFT[input_ids], None

    class Model:
        ea_layer, base_model, use_eagle3 = Head(), mock.Mock(), False
        tokenizer = SimpleNamespace(eos_token_id=END)
        eagenerate = method(EAGLE / "eagle/model/ea_model.py", "eagenerate", scope)

        def __call__(self, tokens, **options):
            return None, TARGET[tokens], TARGET[tokens]

    totals, update = [], scope["update_inference_inputs"]

    def noted(*arguments):
        totals.append(int((found := update(*arguments))[5]))
        return found

    scope["update_inference_inputs"] = noted
    for prompt in PROMPTS:
        totals.clear()
        tokens, count, index = Model().eagenerate(torch.tensor([prompt]), max_new_tokens=LIMIT, log=True)
        answer = tokens[0, len(prompt) :].tolist()
        yield {
            "answer": answer,
            "new_tokens": int(count),
            "idx": index,
            "rounds": np.diff([0, *totals]).tolist(),
        }


def deepspec():
    sys.modules["deepspec.data.parser"] = sys.modules["deepspec.utils"] = mock.Mock()
    sys.modules["deepspec.utils.sampling"] = SimpleNamespace(
        **runpy.run_path(DEEPSPEC / "deepspec/utils/sampling.py")
    )
    code = SimpleNamespace(**runpy.run_path(DEEPSPEC / "deepspec/eval/base_evaluator.py"))

    def propose(output_ids, start, **options):
        chain = [int(output_ids[0, start])]
        for _ in range(GAMMA):
            chain.append(int(DRAFT[chain[-1]].argmax()))
        return code.DraftProposal(GAMMA, torch.tensor([chain]), torch.eye(SIZE)[chain[1:]][None])

    def forward(input_ids, logits_to_keep=0, **options):
        return SimpleNamespace(logits=TARGET[input_ids[:, -logits_to_keep:]])

    settings = {
        "max_new_tokens": LIMIT,
        "max_proposal_tokens": GAMMA,
        "temperature": 0,
        "stop_token_ids": [END],
    }
    parts = {"target_model": forward, "init_context": mock.Mock(), "propose": propose, "update": mock.Mock()}
    answers = [
        code.generate_decoding_sample(input_ids=torch.tensor([x]), **settings, **parts) for x in PROMPTS
    ]
    evaluator = mock.Mock(max_proposal_tokens=GAMMA, device="cpu", global_rank=0, world_size=1)
    with mock.patch("torch.distributed.all_reduce"):
        summary = code.BaseEvaluator.allreduce_response_metrics(evaluator, answers)
    row = code.BaseEvaluator.build_metrics_row(evaluator, dataset_name="", metric_summary=summary)

    asked, scope = [], code.BaseEvaluator.run_dataset.__globals__
    scope["load_and_process_dataset"] = lambda name: [{"turns": [f"Question {i}"]} for i in range(40)]
    scope["encode_chat_messages"] = lambda _, chat, **__: asked.append(chat[0]["content"]) or mock.Mock()
    evaluator.args.seed, evaluator.target_model.generation_config.eos_token_id = 980406, END
    code.BaseEvaluator.run_dataset(evaluator, dataset_name="", max_samples=6)
    return row | {"rounds": [x.acceptance_lengths for x in answers], "six_of_forty": asked}


recording = {
    "target": target.tolist(),
    "draft": draft.tolist(),
    "prompts": PROMPTS,
    "end": END,
    "limit": LIMIT,
}
recording |= {"gamma": GAMMA, "tree": [DEPTH, TOP_K, NODES], "eagle": list(eagle()), "deepspec": deepspec()}
(Path(__file__).parent / "reference/tau.json").write_text(json.dumps(recording, separators=(",", ":")) + "\n")
