"""Keep the best answer to each prompt of a data frame. Run it from the repository's root."""

import pandas

from latentcode import rank_table

ranked = rank_table(pandas.read_csv("examples/answers.csv"))
print(ranked[ranked["rank"] == 1][["response", "probability"]])
