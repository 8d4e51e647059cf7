"""Classifiers over huge label sets, trained with an LSH-sampled softmax."""
