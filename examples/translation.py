"""Translate with an xLSTM encoder and decoder, attention between them, and beam search.

    python examples/translation.py train multi30k runs/translator
    python examples/translation.py score multi30k runs/translator
    python examples/translation.py translate runs/translator "Ein Hund rennt über die Wiese."

`multi30k` holds {train,val,test_2016_flickr}.{de,en}.gz, one sentence a line. `--source` and `--target` choose other
languages.
"""

import gzip
from functools import partial
from pathlib import Path

import sacrebleu
import torch
import typer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import nn

import recurra
from recurra.nn import Dropout, Linear, Norm
from recurra.training import Settings, fit

END = 0  # It also starts a translation.
IGNORED = -100  # What cross_entropy skips.
VOCABULARY, WIDTH, HEADS, DROPOUT = 4000, 192, 4, 0.2

app = typer.Typer(help=__doc__, add_completion=False)


def split_heads(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


class DecoderLayer(nn.Module):
    """An xLSTM block that remembers the translation so far, then a look at the source."""

    def __init__(self):
        super().__init__()
        self.recurrent = recurra.xLSTM(WIDTH, 1, slstm_at=[0], dropout=DROPOUT, final_norm=False)
        self.norm, self.dropout = Norm(WIDTH), Dropout(DROPOUT)
        self.query, self.key, self.value, self.mix = (Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, state, keys, values, visible):
        x, state = self.recurrent(x, state)
        # The beams of one sentence are rows side by side, and here they share its keys and values.
        queries = split_heads(self.query(self.norm(x)).view(len(keys), -1, WIDTH))
        seen = nn.functional.scaled_dot_product_attention(queries, keys, values, visible)
        return x + self.dropout(self.mix(seen.transpose(1, 2).reshape(x.shape))), state


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source_embedding, self.target_embedding = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))
        for embedding in (self.source_embedding, self.target_embedding):
            nn.init.normal_(embedding.weight, std=0.5 * WIDTH**-0.5)
        self.encoder = recurra.xLSTM(WIDTH, 2, slstm_at=[0, 1], bidirectional=True, dropout=DROPOUT)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(2))
        self.output = recurra.xLSTM(WIDTH, 1, slstm_at=[0], dropout=DROPOUT)
        self.dropout = Dropout(DROPOUT)

    def encode(self, ids, lengths):
        """What each decoder layer attends to."""
        y, _ = self.encoder(self.dropout(self.source_embedding(ids) * WIDTH**0.5), lengths=lengths)
        visible = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None, None, None]
        return [(split_heads(layer.key(y)), split_heads(layer.value(y)), visible) for layer in self.layers]

    def decode(self, source, ids, state=None):
        """The logits of the tokens that follow `ids`, and the state to go on from."""
        x, state = self.dropout(self.target_embedding(ids) * WIDTH**0.5), list(state or [None] * (len(self.layers) + 1))
        for index, layer in enumerate(self.layers):
            x, state[index] = layer(x, state[index], *source[index])
        x, state[-1] = self.output(x, state[-1])
        return recurra.ops.linear(x, self.target_embedding.weight), state


def read_lines(folder, split, language):
    path = folder / f"{split}.{language}.gz"
    if not path.is_file():
        raise typer.BadParameter(f"{path} is missing")
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        return [" ".join(line.split()) for line in lines]


def train_tokenizer(lines):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFKC(), decoders.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<end>", "<unk>"], show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def to_ids(tokenizer, lines):
    return [[*encoding.ids, END] for encoding in tokenizer.encode_batch(lines)]


def batches(pairs, shuffle=False):
    for group in recurra.group_by_length([max(map(len, pair)) for pair in pairs], 1536, shuffle=shuffle):
        sources, targets = zip(*(pairs[row] for row in group), strict=True)
        yield (
            recurra.pad(sources),
            recurra.pad([END, *ids[:-1]] for ids in targets)[0],
            recurra.pad(targets, IGNORED)[0],
        )


def translation_loss(model, batch):
    source, previous, wanted = batch
    logits, _ = model.decode(model.encode(*source), previous)
    return nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), label_smoothing=0.1)


@torch.no_grad()
def translations(folder, lines, beams):
    model = Translator().eval()
    model.load_state_dict(load_file(folder / "translator.safetensors"))
    reader, writer = (Tokenizer.from_file(str(folder / f"{side}.json")) for side in ("source", "target"))
    sentences, translated = to_ids(reader, lines), {}
    for group in recurra.group_by_length([len(ids) for ids in sentences], 512):
        ids, lengths = recurra.pad(sentences[row] for row in group)
        step, start = partial(model.decode, model.encode(ids, lengths)), torch.full_like(lengths, END)
        found = recurra.beam_search(step, start, end=END, max_tokens=ids.shape[1] * 3 // 2 + 5, beams=beams)
        translated |= dict(zip(group, writer.decode_batch(found), strict=True))
    return [translated[row] for row in range(len(lines))]


@app.command()
def train(data: Path, model: Path, steps: int = 2500, source: str = "de", target: str = "en", seed: int = 0):
    """Train on the folder DATA, and save into MODEL the weights that validate best."""
    tokenizers = {language: train_tokenizer(read_lines(data, "train", language)) for language in (source, target)}
    model.mkdir(parents=True, exist_ok=True)

    def read_pairs(split):
        sides = (to_ids(tokenizers[language], read_lines(data, split, language)) for language in (source, target))
        return list(zip(*sides, strict=True))

    training, validation = read_pairs("train"), list(batches(read_pairs("val")))
    endless = (batch for _ in range(steps) for batch in batches(training, shuffle=True))

    def validate(translator):
        return sum(translation_loss(translator, batch) for batch in validation) / len(validation)

    torch.manual_seed(seed)
    settings = Settings(steps=steps, optimizer="muon", learning_rate=4e-3, seed=seed, device="cpu")
    translator = Translator()
    fit(translator, endless, translation_loss, settings, validate=validate, progress=True)
    save_file(translator.state_dict(), model / "translator.safetensors")
    tokenizers[source].save(str(model / "source.json"))
    tokenizers[target].save(str(model / "target.json"))


@app.command()
def score(
    data: Path, model: Path, split: str = "test_2016_flickr", source: str = "de", target: str = "en", beams: int = 5
):
    """Print the sacreBLEU of MODEL on one split in DATA."""
    bleu = sacrebleu.BLEU()
    print(
        bleu.corpus_score(
            translations(model, read_lines(data, split, source), beams), [read_lines(data, split, target)]
        )
    )
    print(bleu.get_signature())


@app.command()
def translate(model: Path, sentences: list[str], beams: int = 5):
    """Print the translation of each of SENTENCES."""
    print(*translations(model, sentences, beams), sep="\n")


if __name__ == "__main__":
    app()
