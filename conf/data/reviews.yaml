# Openings of film reviews, many of them negative.
train: sample:reviews.txt
val: sample:reviews_held_out.txt
