"""transformers on the CPU, in float32: its greedy reply, and how likely it finds other texts."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, question, opening, *texts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
prompt = tokenizer(question, return_tensors="pt")
result = model.generate(
    **prompt, do_sample=False, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
)
best = torch.cat(result.logits).topk(2).values


def surprise(text):
    tokens = tokenizer(opening + text, return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, : len(tokenizer(opening).input_ids)] = -100
    return model(tokens, labels=labels).loss.item()


reply = result.sequences[0, prompt["input_ids"].shape[1] :]
answer = {
    "reply": tokenizer.decode(reply, skip_special_tokens=True),
    "margin": (best[:, 0] - best[:, 1]).min().item(),
    "surprises": list(map(surprise, texts)),
}
print(json.dumps(answer))
