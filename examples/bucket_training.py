"""Trains a classifier on shards in a bucket, and keeps its checkpoints in the bucket too.

The trainer has no keys and no S3 client: two backed directories stand for the bucket. Only the
first epoch waits for it. Run the trainer again, even on a new cluster, and it resumes.

    python examples/bucket_training.py --make-shards s3://my-bucket/shards
    crail backing --path /train/shards --url s3://my-bucket/shards &
    crail backing --path /train/checkpoints --url s3://my-bucket/checkpoints --write-back &
    python examples/bucket_training.py --epochs 3

bucket-training.yaml does the same on Kubernetes.
"""

import argparse
import io

import fsspec
import numpy

import crail

SHARDS, CHECKPOINTS = "/train/shards", "/train/checkpoints"
SHARD_COUNT, SAMPLES, FEATURES = 16, 1000, 64
BATCH, LEARNING_RATE, KEPT = 100, 0.5, 2


def make_shards(url):
    random = numpy.random.default_rng(0)
    truth = random.normal(size=FEATURES)
    for number in range(SHARD_COUNT):
        features = random.normal(size=(SAMPLES, FEATURES)).astype("float32")
        with fsspec.open(f"{url.rstrip('/')}/{number:04}.npz", "wb") as file:
            file.write(packed(features=features, labels=features @ truth > 0))


def packed(**arrays):
    buffer = io.BytesIO()
    numpy.savez(buffer, **arrays)
    return buffer.getvalue()


def train_epoch(fs, weights, epoch):
    """Logistic regression. It changes `weights`, and returns the share that it got right."""
    right = total = 0
    for name in numpy.random.default_rng(epoch).permutation(fs.listdir(SHARDS)):
        shard = numpy.load(io.BytesIO(fs.get(f"{SHARDS}/{name}")))
        features, labels = shard["features"], shard["labels"]
        for start in range(0, len(labels), BATCH):
            batch = slice(start, start + BATCH)
            errors = 1 / (1 + numpy.exp(-features[batch] @ weights)) - labels[batch]
            weights -= LEARNING_RATE * errors @ features[batch] / len(errors)
            right, total = right + (abs(errors) < 0.5).sum(), total + len(errors)
    return right / total


def restore(fs):
    if not (names := fs.listdir(CHECKPOINTS)):
        return 0, numpy.zeros(FEATURES)
    checkpoint = numpy.load(io.BytesIO(fs.get(f"{CHECKPOINTS}/{names[-1]}")))
    print(f"resuming from {names[-1]}")
    return int(checkpoint["epoch"]), checkpoint["weights"]


def save(fs, epoch, weights):
    path = f"{CHECKPOINTS}/epoch-{epoch:04}.npz"
    fs.put(path, packed(epoch=epoch, weights=weights))
    # The old ones go only once the bucket has this one, so that it is never without any.
    fs.persist(path)
    for name in fs.listdir(CHECKPOINTS)[:-KEPT]:
        fs.remove(f"{CHECKPOINTS}/{name}")


def train(fs, epochs):
    if not fs.listdir(SHARDS):
        raise SystemExit(f"{SHARDS} is empty: fill the bucket with --make-shards")
    done, weights = restore(fs)
    for epoch in range(done + 1, epochs + 1):
        accuracy = train_epoch(fs, weights, epoch)
        save(fs, epoch, weights)
        print(f"epoch {epoch}: {accuracy:.1%} right; its checkpoint is in the bucket")
    fs.persist(CHECKPOINTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--make-shards", metavar="URL", help="write a made-up data set, and exit")
    options = parser.parse_args()
    if options.make_shards:
        make_shards(options.make_shards)
    else:
        with crail.connect() as fs:
            train(fs, options.epochs)


if __name__ == "__main__":
    main()
