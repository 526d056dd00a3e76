# The public names of release 0.1.0. Users' scripts and saved runs depend on them, so never remove or change one.

commands: [ppo-train, ppo-preview, ppo-evaluate, ppo-generate, ppo-chat, ppo-export, ppo-label, ppo-dialogues]

# The options of each group. Each model has its Hub id.
groups:
  adapter: [lora, none, prompt]
  critic: [separate, shared]
  data: [assistant, chat_log, citations, digits, even_numbers, instructions, medical, medical_pairs,
    preferences, reference_answers, reviews, word_problems]
  experiment: [assistant_ppo, assistant_reward, assistant_sft, citation_ppo, citation_sft, digits_ppo,
    digits_reward, digits_sft, gsm8k_grpo, medical_ppo, medical_reward, reference_ppo]
  hardware: [auto, bf16, cpu, cuda, ddp, fsdp, mps]
  logger: [csv, none, tensorboard, wandb]
  model: {distilgpt2: distilbert/distilgpt2, galactica: facebook/galactica-125m, glm4: zai-org/glm-4-9b-chat-hf,
    gpt2: openai-community/gpt2, gpt2_instruct: vicgalle/gpt2-open-instruct-v1, llama13b: huggyllama/llama-13b,
    llama33b: huggyllama/llama-30b, llama65b: huggyllama/llama-65b, llama7b: huggyllama/llama-7b,
    smollm2: HuggingFaceTB/SmolLM2-135M-Instruct, tinyllama: TinyLlama/TinyLlama-1.1B-Chat-v1.0}
  reward: [citation, digits, exact, fluency, function, judge, length, mean, model, number, regex,
    rouge, sentiment, simhash, sum, zero_shot]
  stage: [ppo, reward, sft]

# The keys of each stage and command, with their schema's defaults. ??? has no default.
keys:
  sft:
    output_dir: null
    max_steps: null
    max_epochs: null
    resume: null
    checkpoint: &checkpoint {every: 50, minutes: 15.0, keep: 2}
    validation: &validation {every: 50, patience: null}
    logger: &logger {kind: tensorboard, project: null}
    sweep: &sweep {metric: null, best: null}
    stage: sft
    seed: 0
    allow_changes: false
    model: &model {name: distilbert/distilgpt2, dtype: auto, quantization: null, trust_remote_code: false}
    data: &data
      train: null
      val: null
      val_size: null
      subset: null
      columns: {prompt: null, completion: null, score: null, chosen: null, rejected: null}
      roles: {user: null, assistant: null}
      template: null
      chat_template: auto
      max_length: null
      min_prompt_tokens: null
      max_prompt_tokens: null
      every_turn: false
    optim: &optim {lr: null, warmup_steps: 0, decay_steps: null, final_lr_share: 0.1, betas: null,
      weight_decay: 0.0, max_grad_norm: 1.0, max_skipped: 5}
    hardware: &hardware {accelerator: auto, strategy: auto, devices: null, precision: auto, max_tokens: null,
      max_rows: 64, activation_checkpointing: false, deterministic: false, cpu_offload: false, gather_to_sample: auto,
      shard_rewards_from: 1000000000.0}
    batch_size: 16
    dropout: false
    sft: {loss_on: completion, samples: 4}
    sampling: &sampling_64
      max_new_tokens: 64
      lowest_limit: null
      temperature: 1.0
      stop: []
      stop_at_eos: true
      sentence_after_words: null
  reward:
    output_dir: null
    max_steps: null
    max_epochs: null
    resume: null
    checkpoint: *checkpoint
    validation: *validation
    logger: *logger
    sweep: *sweep
    stage: reward
    seed: 0
    allow_changes: false
    model: *model
    data: *data
    optim: *optim
    hardware: *hardware
    batch_size: 16
    dropout: false
    reward_model: {head: linear, margin: 0.0}
  ppo:
    output_dir: null
    max_steps: null
    max_epochs: null
    resume: null
    checkpoint: *checkpoint
    validation: *validation
    logger: *logger
    sweep: *sweep
    stage: ppo
    seed: 0
    allow_changes: false
    model: *model
    data: *data
    optim: *optim
    hardware: *hardware
    sampling: *sampling_64
    ppo: &ppo
      rollout_size: 32
      minibatch_size: null
      epochs: 1
      advantage: gae
      group_size: null
      divide_by_deviation: true
      gamma: 1.0
      lam: 0.95
      whiten_advantages: true
      clip: 0.2
      clip_high: null
      average_by: token
      value_clip: 0.2
      value_coef: 0.1
      entropy_coef: 0.0
      scale_reward: false
      reward_clip: null
      cut_penalty: 0.0
      kl: {coef: 0.03, term: null, target: null, horizon: 10000, stop: null}
    mix: &mix {train: null, coef: 0.5, batch_size: 8, max_length: 256}
    reward_errors: &reward_errors {retries: 0, score: null}
  chat:
    seed: 0
    model: *model
    hardware: *hardware
    sampling: &sampling_128
      max_new_tokens: 128
      lowest_limit: null
      temperature: 1.0
      stop: []
      stop_at_eos: true
      sentence_after_words: null
    run: null
    system: null
    chat_template: true
  evaluate:
    seed: 0
    model: *model
    hardware: *hardware
    sampling: *sampling_128
    run: ???
    data: *data
    reward_errors: *reward_errors
    samples: 1
    output_dir: null
  export: {run: '???', output_dir: null, merged: null, base: null}
  generate:
    seed: 0
    model: *model
    hardware: *hardware
    sampling: *sampling_128
    run: null
    data: *data
    output: null
    column: generated
  label:
    seed: 0
    model: *model
    hardware: *hardware
    sampling:
      max_new_tokens: 32
      lowest_limit: null
      temperature: 0.0
      stop: []
      stop_at_eos: true
      sentence_after_words: null
    endpoint: &endpoint {url: null, key_variable: OPENAI_API_KEY, concurrency: 4, timeout: 120.0,
      retries: 5}
    data: *data
    rubric: {template: null, low: 0.0, high: 5.0}
    output: null
  dialogues:
    seed: 0
    model: *model
    hardware: *hardware
    sampling: *sampling_128
    endpoint: *endpoint
    person:
      name: null
      endpoint: {url: null, key_variable: OPENAI_API_KEY, concurrency: 4, timeout: 120.0, retries: 5}
      instruction: 'You are a curious person who is chatting with an assistant. Write only your own
        next message: one short question or remark.'
    data: *data
    system: null
    dialogues: 10
    turns: 3
    memory: 3
    output: null
  preview:
    output_dir: null
    max_steps: null
    max_epochs: null
    resume: null
    checkpoint: *checkpoint
    validation: *validation
    logger: *logger
    sweep: *sweep
    stage: ppo
    seed: 0
    allow_changes: false
    model: *model
    data: *data
    optim: *optim
    hardware: *hardware
    sampling: *sampling_64
    ppo: *ppo
    mix: *mix
    reward_errors: *reward_errors
    format: text
    limit: null

# The keys of each kind of adapter, critic and reward, which kinds a stage or command takes, and its schema's own.
kinds:
  adapter:
    none: {kind: none}
    lora: {kind: lora, r: null, alpha: null, target_modules: null, layers: null}
    prompt: {kind: prompt, tokens: null, text: null}
  critic:
    shared: {kind: shared, lr: 0.03, warmup_steps: 0}
    separate: {kind: separate, name: null, lr: null, head_lr: 0.03, warmup_steps: 0}
  reward:
    sentiment: {kind: sentiment, weight: 1.0, name: distilbert/distilbert-base-uncased-finetuned-sst-2-english,
      quantization: null, trust_remote_code: false, label: null, label_column: null, output: null,
      reads: both}
    model: {kind: model, weight: 1.0, name: '???', quantization: null, trust_remote_code: false, label: null,
      label_column: null, output: null, reads: both}
    zero_shot:
      kind: zero_shot
      weight: 1.0
      name: facebook/bart-large-mnli
      quantization: null
      trust_remote_code: false
      label: null
      label_column: null
      output: null
      reads: both
      labels: []
      hypothesis: This text is about {}.
    fluency: {kind: fluency, weight: 1.0, name: distilbert/distilgpt2, quantization: null, trust_remote_code: false,
      offset: 4.0}
    rouge:
      kind: rouge
      weight: 1.0
      column: ???
      variants: [rougeL]
      measure: f1
      stem: false
    simhash: {kind: simhash, weight: 1.0, column: '???'}
    exact: {kind: exact, weight: 1.0, column: '???', ignore_case: true}
    number: {kind: number, weight: 1.0, column: '???', tolerance: null, partial: false}
    length: {kind: length, weight: 1.0, unit: words, target: null}
    regex: {kind: regex, weight: 1.0, pattern: '???'}
    digits: {kind: digits, weight: 1.0, direction: increasing, multiple_of: 2, sign: any, min_length: 5}
    judge:
      kind: judge
      weight: 1.0
      name: ???
      quantization: null
      trust_remote_code: false
      endpoint: {url: null, key_variable: OPENAI_API_KEY, concurrency: 4, timeout: 120.0, retries: 5}
      rubric: {template: null, low: 0.0, high: 5.0}
      max_new_tokens: 32
      unparsed_score: null
    function: {kind: function, weight: 1.0, function: null}
    sum: {kind: sum, terms: '???', baseline: 0.0, empty_score: null}
    mean: {kind: mean, terms: '???', baseline: 0.0, empty_score: null}
kinds_taken:
  sft:
    adapter: &adapters [none, lora, prompt]
  reward:
    adapter: [none, lora]
  ppo:
    adapter: *adapters
    critic: [shared, separate]
    reward: &rewards [sentiment, model, zero_shot, fluency, rouge, simhash, exact, number, length,
      regex, digits, judge, function, sum, mean]
  evaluate:
    reward: *rewards
  preview:
    adapter: *adapters
    critic: [shared, separate]
    reward: *rewards
default_kinds:
  sft: {adapter: none}
  reward: {adapter: none}
  ppo: {adapter: lora, critic: shared, reward: sentiment}

# What a command line's default presets put over the schema's defaults.
set_by_presets:
  sft: {data.train: 'sample:instructions.jsonl', adapter.kind: none}
  reward: {data.train: 'sample:preferences.jsonl', adapter.kind: none}
  ppo: {data.train: 'sample:reviews.txt', data.val: 'sample:reviews_held_out.txt', sampling.max_new_tokens: 16,
    adapter.kind: lora, critic.kind: shared, reward.kind: sentiment}
  evaluate: {reward.kind: sentiment}
  label: {model.name: HuggingFaceTB/SmolLM2-135M-Instruct}
  dialogues: {model.name: HuggingFaceTB/SmolLM2-135M-Instruct}
  preview: {data.train: 'sample:reviews.txt', data.val: 'sample:reviews_held_out.txt', sampling.max_new_tokens: 16,
    adapter.kind: lora, critic.kind: shared, reward.kind: sentiment}

# NAME is the name of a reward term.
metrics:
  ppo: [reward/mean, reward/std, reward/shaped, reward/failed, reward/unjudged, reward/terms/NAME,
    policy/kl, policy/kl_coef, policy/entropy, policy/step_kl, policy/clip_fraction, policy/first_log_ratio,
    critic/value, critic/explained_variance, critic/clip_fraction, loss/policy, loss/mix, loss/value,
    optim/lr, optim/grad_norm, optim/skipped, optim/updates, completion/length, completion/cut_share,
    completion/empty_share, completion/repetition, tokens/prompt, tokens/completion, tokens/per_s,
    time/step_s, time/sample_s, time/reward_s, time/score_s, time/update_s, val/reward, val/terms/NAME,
    val/kl, val/entropy, val/length, val/cut_share, val/empty_share, val/repetition, val/mix_perplexity]
  sft: [train/loss, val/loss, tokens/total, tokens/per_s, time/step_s, optim/lr, optim/grad_norm,
    optim/skipped, val/perplexity]
  scores: [train/loss, val/loss, tokens/total, tokens/per_s, time/step_s, optim/lr, optim/grad_norm,
    optim/skipped, val/mae, val/pearson, val/spearman, val/length_pearson, val/length_spearman]
  pairs: [train/loss, val/loss, tokens/total, tokens/per_s, time/step_s, optim/lr, optim/grad_norm,
    optim/skipped, val/accuracy, val/length_accuracy]
tensorboard_text: [samples/train, samples/validation]

# In a run folder. Those under ppo are of a LoRA run with logger=csv that was extended, evaluated and exported.
files:
  every_run: [config.yaml, metrics.jsonl, samples.jsonl, summary.json, tensorboard, checkpoints/last.ckpt,
    checkpoints/best.ckpt, model/README.md, model/origins.json, model/tokenizer.json, model/tokenizer_config.json]
  sft: [model/config.json, model/model.safetensors]
  reward: [model/config.json, model/model.safetensors, model/reward_model.json]
  ppo: [model/adapter_config.json, model/adapter_model.safetensors, checkpoints/step_0000001.ckpt,
    model_step_1, csv/version_0/metrics.csv, evaluation/evaluation.json, evaluation/plot.png, evaluation/samples.jsonl,
    export/model.safetensors]

# The keys of summary.json, and of a line in samples.jsonl.
summary: [format_version, stage, steps, seconds, world_size, model_step, before, after]
samples:
  sft: [step, prompt, completion, finish]
  ppo: [step, prompt, completion, reward, kl, finish]

# The arguments of a config are its stage's keys, without those of the run (output_dir to sweep).
python:
  PPOConfig: null
  SFTConfig: null
  RewardConfig: null
  Reward: null
  PPOModule:
    positional: [config, reward]
    keyword: [model, tokenizer]
    defaults: {reward: null, model: null, tokenizer: null}
  SFTModule:
    positional: [config]
    keyword: [model, tokenizer]
    defaults: {model: null, tokenizer: null}
  RewardModule:
    positional: [config]
  DataModule:
    positional: [config, train, val]
    defaults: {train: null, val: null}
  PPOModule.export:
    positional: [self, folder, merged]
    defaults: {merged: null}
  SFTModule.export:
    positional: [self, folder, merged]
    defaults: {merged: null}
  RewardModule.export:
    positional: [self, folder, merged]
    defaults: {merged: null}
