"""Times the embeddings, the programs and the training tools."""
