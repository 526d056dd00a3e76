name: facebook/galactica-125m
