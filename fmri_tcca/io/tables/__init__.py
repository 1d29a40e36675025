"""Table input and output: motion parameters, events, confounds and component labels."""
