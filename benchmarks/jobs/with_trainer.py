"""A small BERT under the Hugging Face Trainer, which fuses its optimizer itself."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)

sizes = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
model = BertForSequenceClassification(BertConfig(**sizes))
rows = [{"input_ids": torch.randint(30_000, (64,)), "labels": at % 2} for at in range(4096)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1000,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=rows).train()
