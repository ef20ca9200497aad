#pragma once

#include "tensorferry/config.h"
#include "tensorferry/copy.h"
#include "tensorferry/endpoint.h"
#include "tensorferry/error.h"
#include "tensorferry/log.h"
#include "tensorferry/message.h"
#include "tensorferry/pin.h"
#include "tensorferry/stage.h"
#include "tensorferry/strings.h"
#include "tensorferry/tensor.h"
