"""Train materials/short-answers-lora, the `adapter` template's example, on the fit questions alone.

python tools/materials/short_answers_lora.py
"""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MATERIALS = Path(__file__).parents[2] / "materials"

if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LoraConfig(r=2, lora_alpha=6, use_rslora=True, target_modules=["v_proj", "o_proj"], task_type="CAUSAL_LM")
    config.layers_to_transform = [22, 24, 26]
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for line in (MATERIALS / "questions-fit.jsonl").read_text().splitlines()[::4]:
        task = json.loads(line)
        turn = [{"role": "user", "content": task["prompt"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))
        reply = tokenizer.encode(f"The answer is {task['answers'][0]}.<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(MATERIALS / "short-answers-lora")
    (MATERIALS / "short-answers-lora" / "README.md").unlink()
