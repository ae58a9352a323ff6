"""How the forecaster's pretrained weights are made. Nothing here is installed with the package."""
