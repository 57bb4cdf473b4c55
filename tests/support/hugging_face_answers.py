"""Saves inputs, and what each model's own library answers when it is used as its model card says.

It uses nothing of this project.
"""

import json
import sys
from pathlib import Path

import skimage.data
import timm.data
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "vit": "google/vit-base-patch16-224",
    "resnet18": "timm/resnet18.a1_in1k",
}
QUERY = "How many people live in Berlin?"
LONG = "The plot drags on. " * 100 + "But Berlin, with 3.6 million people, is wonderful. " * 30
TEXTS = [
    "I loved every minute of it.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "  A dull, joyless film.\r\n",
    "\ufeffNaïve café 東京 🙂 [SEP] e\u0301\u200b\x00 ½ İstanbul",
    LONG,
]
PAIRS = [*((QUERY, text) for text in TEXTS), (LONG, LONG[900:])]


def photos(folder):
    cat = Image.fromarray(skimage.data.chelsea())
    cat.save(folder / "cat.png")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.fromarray(skimage.data.coffee()).rotate(90, expand=True).save(folder / "cup.jpg", exif=sideways)
    Image.fromarray(skimage.data.astronaut()[:, :377]).convert("L").save(folder / "grey.png")
    return [str(folder / name) for name in ("cat.png", "cup.jpg", "grey.png")]


def sentiment(inputs):
    classify = transformers.pipeline("text-classification", MODELS["sentiment"], top_k=None, truncation=True)
    return [{each["label"]: each["score"] for each in classify([one])[0]} for one in inputs]


def vit(files):
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS["vit"], backend="pil")
    classify = transformers.pipeline("image-classification", MODELS["vit"], image_processor=processor)
    return classify(files, top_k=5)


def resnet18(files, folder):
    model = timm.create_model(f"hf-hub:{MODELS['resnet18']}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(transformers.image_utils.load_image(file)) for file in files])
    pixels.numpy().tofile(folder / "pixels")
    return model(pixels).tolist()


def small_embedder(folder, tokenizer, **pooling):
    """Untrained, with every step unlike MiniLM's: other pooling, a dense layer, a prompt, no normalising."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(initializer_range=0.5, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    steps = [
        modules.Transformer(str(folder), max_seq_length=24),
        modules.Pooling(16, **pooling),
        modules.Dense(16, 8),
    ]
    model = SentenceTransformer(modules=steps, prompts={"query": "query: "}, default_prompt_name="query")
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder))


def main(folder):
    files = photos(folder)
    embedder = SentenceTransformer(MODELS["embedder"])
    tokens = embedder.tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    small_embedder(folder / "unservable", embedder.tokenizer, pooling_mode="mean", include_prompt=False)
    answers = {
        "models": MODELS,
        "texts": TEXTS,
        "pairs": PAIRS,
        "photos": [Path(file).name for file in files],
        "embedder": embedder.encode(TEXTS).tolist(),
        "token_counts": list(map(len, embedder.tokenizer(TEXTS, truncation=True)["input_ids"])),
        "tokens": {name: tensor.tolist() for name, tensor in tokens.items()},
        "hidden": embedder[0].auto_model(**tokens).last_hidden_state.tolist(),
        "small": small_embedder(folder / "small", embedder.tokenizer, pooling_mode="max")
        .encode(TEXTS)
        .tolist(),
        "sentiment": sentiment(TEXTS),
        "sentiment_of_pair": sentiment([{"text": TEXTS[0], "text_pair": TEXTS[3]}]),
        "reranker": CrossEncoder(MODELS["reranker"]).predict(PAIRS).tolist(),
        "vit": vit(files),
        "resnet18": resnet18(files, folder),
    }
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
