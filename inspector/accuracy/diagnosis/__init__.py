"""From verdicts on outputs to findings: culprits, causes, impact, the start of a NaN, unstable runs."""
