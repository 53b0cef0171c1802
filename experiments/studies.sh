#!/usr/bin/env bash
# Every study of README.md, on one store. Run it again to continue: experiments/studies.sh DATA [STUDY ...]
# DATA is a folder with mt_bench.jsonl and spec_bench.jsonl, as published, and the start of GSM8K's training split
# as gsm8k_train_2k.jsonl.
set -euo pipefail
data=$1 && shift
runs=${RUNS:-runs} results=$(dirname "$0")/results
store=$runs/hour/store  # from train/recipe/smollm2-hour.yaml

mkdir -p "$runs"
awk 'NR % 5 == 1' "$data/mt_bench.jsonl" > "$runs/mt_bench_16.jsonl"
awk 'NR % 5 < 2' "$data/mt_bench.jsonl" > "$runs/mt_bench_32.jsonl"

# Two runs at a time, each alone on a core.
train() { OMP_NUM_THREADS=1 drafthead sweep data.path="$store" evaluate=false hydra/launcher=joblib hydra.launcher.n_jobs=2 "$@"; }
measure() {  # PROMPTS NEW_TOKENS OVERRIDE...
  drafthead sweep data.path="$store" prompts.path="$1" prompts.turns=1 decode.max_new_tokens="$2" "${@:3}"
}
report() { drafthead report runs="$runs/$1" out="$results/$1" "${@:2}"; }
# The width study's two heads of full width, which have had equal training.
heads() { grep -l '"hidden_size": 576' "$runs"/width/head-*/run.json | xargs grep -l '"seed": 0' | xargs dirname | paste -sd,; }

width() {
  train experiment=width out="$runs/width"
  train experiment=width head=eagle3 head.hidden_size=192 seed=1,2 out="$runs/width"
  measure "$runs/mt_bench_16.jsonl" 128 experiment=width out="$runs/width"
  measure "$runs/mt_bench_16.jsonl" 128 experiment=width head=eagle3 head.hidden_size=192 seed=1,2 out="$runs/width"
  report width
}
compare() { measure "$2" 64 checkpoint="$(heads)" out="$runs/$1" "${@:3}"; }
trees() { compare trees "$runs/mt_bench_16.jsonl" experiment=trees && report trees; }
batches() { compare batches "$runs/mt_bench_32.jsonl" experiment=batches && report batches; }
temperatures() { compare temperatures "$runs/mt_bench_16.jsonl" experiment=temperatures && report temperatures; }
contexts() {
  for category in qa summarization; do
    grep -m 8 "\"category\": \"$category\"" "$data/spec_bench.jsonl" > "$runs/$category.jsonl"
  done
  compare contexts "$runs/qa.jsonl,$runs/summarization.jsonl"
  report contexts x=context
}
recipe() { train experiment=recipe out="$runs/recipe" && report recipe; }
rates() {
  train train.minutes=2 train.evaluations=1 train.unroll=3 train.learning_rate=9e-4 out="$runs/rates"
  train train.minutes=5 train.evaluations=1 train.learning_rate=9e-4 train.unroll=2 train.optimiser=adamw,muon out="$runs/rates"
  train train.minutes=5 train.evaluations=1 train.learning_rate=9e-4 train.unroll=3 train.optimiser=muon out="$runs/rates"
  report rates
}
published() {
  train experiment=published_eagle3 train.minutes=2 train.evaluations=1 train.learning_rate=5e-4,1.5e-3,4e-3 out="$runs/published"
  train experiment=published_eagle3 train.minutes=20 train.evaluations=4 train.learning_rate=1.5e-3 out="$runs/published"
  report published
}
split() {  # a core writes a conversation in 0.45 s, so each of these takes three minutes in all
  for pair in 100:2.25 200:1.5 300:0.75; do
    train data.limit="${pair%:*}" train.minutes="${pair#*:}" train.evaluations=1 train.unroll=3 train.learning_rate=1.736e-3 out="$runs/split"
  done
  report split
}
tokens() { train experiment=tokens out="$runs/tokens" && report tokens x=training_tokens; }
warm() {  # from the head of `make demo`
  drafthead capture data.path="$data/gsm8k_train_2k.jsonl" data.limit=320 data.max_new_tokens=128 data.batch_size=36 out="$runs/gsm8k"
  from_demo() { drafthead train -m checkpoint="$runs/demo/head" train.evaluations=1 train.learning_rate=8.7e-4,2.6e-4,8.7e-5,2.6e-5 "$@"; }
  from_demo data.path="$runs/demo/store" data.limit=16 train.max_steps=8 out="$runs/warm/few"
  from_demo data.path="$runs/demo/store" train.max_steps=40 out="$runs/warm/seen"
  from_demo data.path="$runs/gsm8k" train.max_steps=8,60 out="$runs/warm/new"
}

[ $# -gt 0 ] || set -- warm recipe rates published split tokens width trees batches temperatures contexts
for study in "$@"; do "$study"; done
