workspace(name = "tfrobust")
