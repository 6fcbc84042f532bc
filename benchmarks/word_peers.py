"""Training the peers of the word models on all cores, with the settings of a Shardvec config.

A `config` may also be nested namespaces with the same attributes: the sweep runs these functions
without importing Shardvec.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from gensim.models import FastText, KeyedVectors, Word2Vec

_CORE_COUNT = len(os.sched_getaffinity(0))


class PeerResult(NamedTuple):
    train_seconds: float
    total_seconds: float  # from text to vectors, so including the counting of words
    vectors: KeyedVectors


def train_gensim(config: Any) -> PeerResult:
    """Train Word2Vec, or FastText if the model has subwords, in the faster `corpus_file` mode."""
    model = config.model
    corpus = str(config.data.train[0])
    settings = {
        "vector_size": model.dim,
        "window": model.window,
        "sg": getattr(model, "architecture", model.kind) != "cbow",
        "hs": model.loss == "hs",
        "negative": model.negatives if model.loss == "ns" else 0,
        "ns_exponent": model.noise_power,
        "min_count": config.data.min_count,
        "sample": config.data.sample,
        "alpha": config.train.lr,
        "seed": config.seed + 1,
        "workers": _CORE_COUNT,
    }
    if subwords := getattr(model, "subwords", None):
        peer = FastText(
            min_n=subwords.min_n, max_n=subwords.max_n, bucket=subwords.buckets, **settings
        )
    else:
        peer = Word2Vec(**settings)

    started = time.monotonic()
    peer.build_vocab(corpus_file=corpus)
    training_started = time.monotonic()
    peer.train(corpus_file=corpus, total_words=peer.corpus_total_words, epochs=config.train.epochs)
    finished = time.monotonic()
    return PeerResult(finished - training_started, finished - started, peer.wv)


def train_fasttext(config: Any) -> PeerResult:
    """Both times include fastText's counting of words, which cannot be timed separately."""
    from fasttext import train_unsupervised
    from gensim.models.fasttext import load_facebook_vectors

    model = config.model
    started = time.monotonic()
    peer = train_unsupervised(
        str(config.data.train[0]),
        model=model.architecture,
        loss=model.loss,
        dim=model.dim,
        ws=model.window,
        neg=model.negatives,
        minn=model.subwords.min_n,
        maxn=model.subwords.max_n,
        bucket=model.subwords.buckets,
        minCount=config.data.min_count,
        t=config.data.sample,
        lr=config.train.lr,
        epoch=config.train.epochs,
        thread=_CORE_COUNT,
        verbose=0,
    )
    seconds = time.monotonic() - started

    with tempfile.TemporaryDirectory() as directory:
        model_file = f"{directory}/model.bin"
        peer.save_model(model_file)
        return PeerResult(seconds, seconds, load_facebook_vectors(model_file))


def train_glove(config: Any, program_directory: Path) -> PeerResult:
    """Run Stanford's `vocab_count`, `cooccur`, `shuffle` and `glove` from `program_directory`."""
    model = config.model
    corpus = config.data.train[0]
    counting_options = f"-min-count {config.data.min_count}"
    cooccurrence_options = f"-memory 4 -vocab-file vocab -window-size {model.window}"
    training_options = (
        f"-input-file shuffled -vocab-file vocab -save-file vectors -threads {_CORE_COUNT}"
        f" -vector-size {model.dim} -x-max {model.x_max} -alpha {model.alpha}"
        f" -iter {config.train.epochs} -eta {config.train.lr}"
    )

    with tempfile.TemporaryDirectory() as directory:

        def run_program(name: str, options: str, input_file: Path | str, output_file: str) -> None:
            command = [program_directory.absolute() / name, "-verbose", "0", *options.split()]
            with (
                Path(directory, input_file).open("rb") as stdin,
                Path(directory, output_file).open("wb") as stdout,
            ):
                subprocess.run(command, stdin=stdin, stdout=stdout, cwd=directory, check=True)

        started = time.monotonic()
        run_program("vocab_count", counting_options, corpus, "vocab")
        run_program("cooccur", cooccurrence_options, corpus, "counts")
        run_program("shuffle", "-memory 4", "counts", "shuffled")
        training_started = time.monotonic()
        run_program("glove", training_options, "vocab", "log")
        finished = time.monotonic()

        vectors = KeyedVectors.load_word2vec_format(Path(directory, "vectors.txt"), no_header=True)
        return PeerResult(finished - training_started, finished - started, vectors)
