# Openings of film reviews, many of them negative.
train: sample:reviews.txt
