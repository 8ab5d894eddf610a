engine: transformers
