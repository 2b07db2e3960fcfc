"""Text data: labelled texts, language-model corpora, tokenizers and chat templates."""
