# Two papers, an intent and keywords, and the sentence in which one cites the other.
train: sample:citations.jsonl
chat_template: false
min_prompt_tokens: 500
max_prompt_tokens: 900
columns:
  completion: citation
template: |
  # Citing paper
  ## Title
  {{ citing_paper_content.title }}
  ## Abstract
  {{ citing_paper_content.abstract }}

  # Cited paper
  ## Title
  {{ cited_paper_content.title }}
  ## Abstract
  {{ cited_paper_content.abstract }}

  # Text before the citation
  {{ text_before_citation | join(" ") }}

  # Intent
  {{ citation_intent }}

  # Keywords
  {{ keywords | join("; ") }}

  # Citation
