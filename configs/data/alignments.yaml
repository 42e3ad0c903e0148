# Protein alignments: A3M, Stockholm or aligned FASTA.
_target_: fa_modules.training.msa.alignments
root: null # a folder or a file; null takes the few that pyhmmer ships
max_sequences: 16 # per example: the query, and others at random
max_residues: 32 # longer alignments are cut into windows
alphabet: null # protein also takes files that look like DNA or RNA
batch_size: 8
