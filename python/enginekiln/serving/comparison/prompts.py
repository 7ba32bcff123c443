"""The prompts that `test` asks by default, and the reading of a user's own."""

import json
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved

# They are continued as plain text, so they suit base models too. The long one fills several blocks
# of the KV cache.
DEFAULT_PROMPTS = (
    "The harbour master opened the ledger, found the page for the night of the storm, and",
    "Photosynthesis is the process by which",
    "Question: A train covers 180 km in 2.5 hours. What is its average speed?\nAnswer:",
    'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n',
    "Dear Ms. Okafor,\n\nThank you for your letter about the broken boiler. We",
    "The three main causes of the French Revolution were",
    '{"city": "Lisbon", "country": "Portugal", "sights": [',
    "Pour préparer une bonne soupe à l'oignon, il faut d'abord",
    "To change a flat bicycle tyre, follow these steps:\n1.",
    "SELECT customers.name, SUM(orders.total) FROM customers",
    "长城是中国古代最重要的建筑之一。它",
    "The difference between a virus and a bacterium is that",
    "Review: I bought this kettle in March, and",
    "Theorem. There are infinitely many primes.\nProof.",
    "A: Did you remember to feed the cat?\nB:",
    "".join(f"On day {day} the shop sold {day * 37 % 50} loaves. " for day in range(1, 21))
    + "The baker concluded that",
)


def read_prompts(path: Path) -> list[str]:
    """Read one prompt from each line: as text or, in a .jsonl file, as JSON."""
    prompts = []
    lines = decode_saved(path.read_bytes(), path).split("\n")
    for number, line in enumerate((line.removesuffix("\r") for line in lines), 1):
        if line.strip():
            prompts.append(_from_json(line, f"{path}:{number}") if _is_json(path) else line)
    if not prompts:
        raise InputError(f"{path} has no prompts. Write one on each line.")
    return prompts


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _from_json(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not (prompt and isinstance(prompt, str)):
        raise InputError(f'{where}: write each line like {{"prompt": "Once upon a time"}}.')
    return prompt
