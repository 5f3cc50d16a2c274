"""Four clients fine-tune a Hugging Face model by LoRA, and gossip only what they train.

Usage: python examples/lora.py NAME_OR_FOLDER
"""

import sys
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from p2p_recon import Scenario, run

WORDS = {
    "food": ["soup", "bread", "cheese", "rice", "cake", "salad"],
    "weather": ["rain", "snow", "wind", "fog", "storm", "frost"],
}
FRAMES = ["we had {} today", "the {} was bad", "i like {}", "there is more {} than last week"]
TEXTS = [frame.format(word) for own in WORDS.values() for word in own for frame in FRAMES]
LABELS = [topic for topic, own in WORDS.items() for _ in own for _ in FRAMES]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenize = partial(tokenizer, padding="max_length", max_length=12, truncation=True)
base = AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=len(WORDS))
lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
model = get_peft_model(base, lora).train()

scenario = Scenario(
    data={"source": (tokenize(TEXTS), LABELS), "test_per_class": 8},
    missions={"mode": "static"},
    clients={"count": 4},
    topology={"generator": "ring"},
    learner={
        "name": "dpsgd",
        "model": model,
        "optimiser": "adamw",
        "learning_rate": 0.005,
        "rounds": 10,
        "reference_epochs": 0,
    },
    runtime={"engine": "local"},
)
result = run(scenario)
model.print_trainable_parameters()
print(f"accuracy {result.summary['accuracy']['mean']:.1%}")
print(f"{result.summary['bytes_per_client']:,.0f} bytes a client")
print([answer.label for answer in result.predict(tokenize(["i like pasta", "we had hail today"]))])
